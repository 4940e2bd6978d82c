//! One OpenAPI document, merged from every service's routes, and the page that shows it.

use actix_web::{App, HttpResponse, http::Method, web};
use luthier_api::Problem;
use luthier_recipe::{Reading, Recipe, schema};
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_actix_web::{AppExt, service_config::ServiceConfig};
use utoipa_swagger_ui::{Config, SwaggerUi};

use crate::{State, own_routes};

/// Adds a service's public routes, each with its part of the document.
pub type Routes = fn(&mut ServiceConfig);

#[derive(Clone, Copy)]
pub struct Services {
    pub experiments: Routes,
    pub datasets: Routes,
    pub artifacts: Routes,
    pub hub: Routes,
}

#[derive(OpenApi)]
#[openapi(components(schemas(Problem, luthier_api::Update)))]
struct Shared;

fn describe(services: &[Routes]) -> Value {
    let application = App::new().into_utoipa_app().openapi(Shared::openapi());
    json!(services.iter().fold(application, |application, routes| application.configure(routes)).split_for_parts().1)
}

/// A service's paths with their methods, and whether each takes a query. A path with a fixed name comes before one
/// with `{id}` in its place.
pub fn operations(service: Routes) -> Vec<(String, Vec<(Method, bool)>)> {
    let takes_query =
        |operation: &Value| operation["parameters"].as_array().into_iter().flatten().any(|one| one["in"] == "query");
    let method =
        |(name, operation): (&String, &Value)| Some((name.to_uppercase().parse().ok()?, takes_query(operation)));
    let methods = |item: &Value| item.as_object().into_iter().flatten().filter_map(method).collect();
    describe(&[service])["paths"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(path, item)| (path.clone(), methods(item)))
        .collect()
}

impl Services {
    pub fn document(&self) -> String {
        let mut document = describe(&[self.experiments, self.datasets, self.artifacts, self.hub, own_routes]);
        document["info"] = json!({
            "title": "Luthier",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Train and fine-tune language models. A key reaches one project.",
            "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"},
        });
        document["security"] = json!([{"key": []}]);
        let components = &mut document["components"];
        components["securitySchemes"] = json!({"key": {"type": "http", "scheme": "bearer"}});
        for (name, schema) in [("Recipe", schema::<Recipe>()), ("Reading", schema::<Reading>())] {
            components["schemas"][name] = closed(schema);
        }
        let problem = json!({"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}});
        components["responses"] = json!({
            "Refused": {"description": "The request is at fault", "content": problem},
            "Unavailable": {"description": "Try again, with the same Idempotency-Key", "content": problem},
        });
        for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
            item.as_object_mut().into_iter().flatten().for_each(|(_, operation)| complete(path, operation));
        }
        format!("{document:#}\n")
    }
}

/// Adds what holds for every operation.
fn complete(path: &str, operation: &mut Value) {
    operation["tags"] = json!([path.split('/').nth(3)]);
    let responses = &mut operation["responses"];
    for (status, response) in responses.as_object_mut().into_iter().flatten() {
        let reason = status.parse().ok().and_then(|status: actix_web::http::StatusCode| status.canonical_reason());
        response["description"] = json!(reason);
    }
    responses["4XX"] = json!({"$ref": "#/components/responses/Refused"});
    responses["503"] = json!({"$ref": "#/components/responses/Unavailable"});
    if responses.get("201").is_some() {
        let description = "Repeating the request with the same key, within a day, creates nothing more.";
        let key = json!({"name": "Idempotency-Key", "in": "header", "description": description, "schema": {"type": "string"}});
        operation["parameters"] =
            operation["parameters"].as_array().into_iter().flatten().chain([&key]).cloned().collect();
    }
}

/// With no room for unknown keys.
fn closed(mut schema: Value) -> Value {
    fn close(schema: &mut Value) {
        if schema.get("properties").is_some() {
            schema["additionalProperties"] = false.into();
        }
        match schema {
            Value::Object(keywords) => keywords.values_mut().for_each(close),
            Value::Array(forms) => forms.iter_mut().for_each(close),
            _ => {}
        }
    }
    schema.as_object_mut().and_then(|keywords| keywords.shift_remove("$schema"));
    close(&mut schema);
    schema
}

pub fn add_routes(routes: &mut web::ServiceConfig) {
    let document =
        async |state: State| HttpResponse::Ok().content_type("application/json").body(state.document.clone());
    // The page would otherwise send the document's address to an outside validator.
    let page =
        SwaggerUi::new("/docs/{_:.*}").config(Config::new(["../openapi.json"]).use_base_layout().validator_url("none"));
    routes.route("/openapi.json", web::get().to(document)).service(web::redirect("/docs", "docs/")).service(page);
}
