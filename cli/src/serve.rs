//! `luthier serve`

use std::io::{self, Write};

use anyhow::Result;
use clap::Subcommand;
use luthier_gateway::Services;

const SERVICES: Services = Services {
    experiments: luthier_experiments::public_routes,
    datasets: luthier_datasets::public_routes,
    artifacts: luthier_artifacts::public_routes,
    hub: luthier_hub::public_routes,
};

#[derive(Subcommand)]
pub enum Service {
    /// The public port: keys, limits, routing and webhooks
    Gateway(luthier_gateway::Settings),
    /// Experiments, their queue and their results
    Experiments(luthier_experiments::Settings),
    /// Data files
    Datasets(luthier_datasets::Settings),
    /// Exports, conversions and packages
    Artifacts(luthier_artifacts::Settings),
    /// Base models from the Hub, and publications to it
    Hub(luthier_hub::Settings),
    /// A worker that trains on this machine's devices
    Trainer(luthier_trainer::Settings),
}

pub fn run(service: Service) -> Result<()> {
    luthier_platform::start_logging();
    let system = actix_web::rt::System::new();
    let outcome = system.block_on(async {
        match service {
            Service::Gateway(settings) => luthier_gateway::run(settings, SERVICES).await,
            Service::Experiments(settings) => luthier_experiments::run(settings).await,
            Service::Datasets(settings) => luthier_datasets::run(settings).await,
            Service::Artifacts(settings) => luthier_artifacts::run(settings).await,
            Service::Hub(settings) => luthier_hub::run(settings).await,
            Service::Trainer(settings) => luthier_trainer::run(settings).await,
        }
    });
    // Dropping it would wait for a job's threads, whose work another replica takes up.
    std::mem::forget(system);
    outcome
}

pub fn print_document() -> Result<()> {
    Ok(io::stdout().write_all(SERVICES.document().as_bytes())?)
}
