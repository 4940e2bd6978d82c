//! Streams requests to the services. A route is public exactly if it is in its service's part of the API document.

use std::{
    io,
    sync::{Arc, Mutex, PoisonError},
    task::Poll,
};

use actix_web::{
    HttpMessage, HttpRequest, HttpResponse,
    http::header,
    web::{self, Bytes, Payload},
};
use futures_util::{StreamExt, stream};
use luthier_api::{IDEMPOTENCY_KEY, worker};
use luthier_platform::{ApiError, ApiResult, Caller, Credential, JSON_BYTES, NoQuery, Peer, Query, read_limited};
use reqwest::{Body, Method, RequestBuilder};
use tokio::sync::mpsc;

use crate::{Gateway, Routes, State, document::operations};

/// No other header of a caller's reaches a service.
const PASSED_ON: [&str; 6] =
    ["content-type", "range", "if-range", "last-event-id", IDEMPOTENCY_KEY, worker::ATTEMPT_HEADER];

type Choice = fn(&Gateway) -> &Peer;

pub fn add_routes(routes: &mut web::ServiceConfig, gateway: &Gateway) {
    let services: [(Routes, Choice); 4] = [
        (gateway.services.experiments, |gateway| &gateway.experiments),
        (gateway.services.datasets, |gateway| &gateway.datasets),
        (gateway.services.artifacts, |gateway| &gateway.artifacts),
        (gateway.services.hub, |gateway| &gateway.hub),
    ];
    let handler = |peer: Choice, takes_query: bool| {
        move |state: State, request: HttpRequest, body: Payload, query: ApiResult<Query<NoQuery>>| async move {
            query.err().filter(|_| !takes_query).map_or(Ok(()), Err)?;
            forward(peer, state, request, body).await
        }
    };
    for (service, peer) in services {
        for (path, methods) in operations(service) {
            let allowed = methods.iter().map(|(method, _)| method.as_str()).collect::<Vec<_>>().join(", ");
            let resource = web::resource(path).default_service(web::to(move || refuse_method(allowed.clone())));
            routes.service(methods.into_iter().fold(resource, |resource, (method, takes_query)| {
                resource.route(web::method(method).to(handler(peer, takes_query)))
            }));
        }
    }
    routes.route(&format!("{}/{{rest:.*}}", worker::PREFIX), web::to(handler(|gateway| &gateway.experiments, true)));
}

async fn refuse_method(allowed: String) -> actix_web::CustomizeResponder<ApiResult<HttpResponse>> {
    let refusal: ApiResult<HttpResponse> = Err(ApiError::new(405, format!("this route takes {allowed}")));
    actix_web::Responder::customize(refusal).insert_header((header::ALLOW, allowed))
}

async fn forward(peer: Choice, state: State, request: HttpRequest, payload: Payload) -> ApiResult<HttpResponse> {
    // The HTTP client would resolve these, and so reach another route.
    let path = request.match_info().as_str();
    if path.contains('\\') || path.split('/').any(|part| part == "." || part == "..") {
        return Err(ApiError::new(404, "there is no such route"));
    }
    let caller = request.extensions().get::<Caller>().cloned();
    let method = Method::from_bytes(request.method().as_str().as_bytes()).map_err(anyhow::Error::from)?;
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    let with_headers = |upstream: RequestBuilder| {
        let present = PASSED_ON.into_iter().filter_map(|name| Some((name, request.headers().get(name)?)));
        present.fold(upstream, |upstream, (name, value)| upstream.header(name, value.as_bytes()))
    };
    let is_upload = ["multipart/form-data", "application/octet-stream"]
        .iter()
        .any(|kind| request.content_type().eq_ignore_ascii_case(kind));
    let most = match (is_upload, &caller) {
        (false, _) => JSON_BYTES as u64,
        (true, Some(_)) => state.upload_bytes,
        // A worker's checkpoint.
        (true, None) => u64::MAX,
    };
    if request.get_header::<header::ContentLength>().is_some_and(|length| length.0 as u64 > most) {
        return Err(too_large(most));
    }

    let response = if is_upload {
        let (sender, receiver) = mpsc::channel(4);
        // A replica that refuses the connection has read none of it, so the next can have it all.
        let receiver = Arc::new(Mutex::new(receiver));
        let body = || {
            let receiver = receiver.clone();
            Body::wrap_stream(stream::poll_fn(move |context| {
                match receiver.lock().unwrap_or_else(PoisonError::into_inner).poll_recv(context) {
                    Poll::Ready(None) => Poll::Ready(Some(Err(io::Error::other("the caller left")))),
                    polled => polled.map(|chunk| chunk.flatten().map(Ok)),
                }
            }))
        };
        let send = peer(&state).send(method, target, caller.as_ref(), |upstream| with_headers(upstream).body(body()));
        let (mut send, mut pump) = (Box::pin(send), Box::pin(pump(payload, sender, most)));
        tokio::select! {
            response = &mut send => response?,
            pumped = &mut pump => pumped.map(|()| send)?.await?,
        }
    } else {
        let body = Bytes::from(read_limited(payload, JSON_BYTES).await?);
        peer(&state).send(method, target, caller.as_ref(), |upstream| with_headers(upstream).body(body.clone())).await?
    };

    // A live stream can outlast its key.
    let is_live = response.headers().get("content-type").is_some_and(|kind| kind == "text/event-stream");
    let credential = Credential::of(request.headers()).filter(|_| is_live);
    Ok(Peer::pass_back(response, async move || match credential {
        Some(credential) => state.admission.identify(credential, &state.backend.database).await.is_ok(),
        None => true,
    }))
}

/// Ends the body with `None`, so that one that breaks off cannot pass for whole.
async fn pump(mut payload: Payload, sender: mpsc::Sender<Option<Bytes>>, most: u64) -> ApiResult<()> {
    let mut bytes = 0;
    loop {
        let chunk = payload
            .next()
            .await
            .transpose()
            .map_err(|error| ApiError::new(400, format!("cannot read the body: {error}")))?;
        bytes += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        if bytes > most {
            return Err(too_large(most));
        }
        let is_last = chunk.is_none();
        if sender.send(chunk).await.is_err() || is_last {
            return Ok(());
        }
    }
}

fn too_large(most: u64) -> ApiError {
    ApiError::new(413, format!("the body may hold at most {} MiB", most >> 20))
}
