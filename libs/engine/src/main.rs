//! `luthier-engine`: trains, evaluates and generates. It knows folders and events only; see `luthier-protocol`.

mod beams;
mod caller;
mod generate;
mod hardware;
mod model;
mod sampling;
mod session;
mod train;

use std::process::ExitCode;

use anyhow::{Result, bail};
use luthier_protocol::{Event, Failure, PROTOCOL_VERSION, Request};

use crate::caller::Caller;

fn main() -> ExitCode {
    // Panics are caught and reported as events; `RUST_BACKTRACE=full` shows where they began.
    if !std::env::var("RUST_BACKTRACE").is_ok_and(|level| level == "full") {
        std::panic::set_hook(Box::new(|_| {}));
    }
    match luthier_tensors::catch(serve) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            caller::emit(&Event::Failed(Failure::from(&error)));
            ExitCode::FAILURE
        }
    }
}

fn serve() -> Result<()> {
    let caller = Caller::listen()?;
    caller::emit(&Event::Ready { protocol: PROTOCOL_VERSION });
    match caller.next_request()? {
        Request::Train(request) => caller::emit(&Event::Finished(train::train(*request, &caller)?)),
        Request::Load(request) => session::serve(&request, &caller)?,
        _ => bail!("the first request must be `train` or `load`"),
    }
    Ok(())
}
