//! The settings and connections of a service that has state.

use std::{path::PathBuf, sync::Arc};

use actix_web::rt::spawn;
use anyhow::{Context, Result};
use clap::Args;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::{Bus, Database, Secret, Sql, outbox, server::Check};

#[derive(Args)]
pub struct BackendSettings {
    /// postgres://USER:PASSWORD@HOST/DATABASE
    #[arg(long, env = "LUTHIER_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: String,
    /// nats://HOST, or tls://HOST; with TOKEN@ or USER:PASSWORD@ if need be, and commas between servers
    #[arg(long, env = "LUTHIER_NATS_URL", hide_env_values = true, value_name = "URL")]
    nats_url: String,
    /// PEM certificates to trust for Postgres and NATS, beside the system's
    #[arg(long, env = "LUTHIER_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// At least 32 random characters, the same for every service. Stored secrets are lost without it
    #[arg(long, env = "LUTHIER_SECRET", hide_env_values = true)]
    secret: String,
}

#[derive(Clone)]
pub struct Backend {
    pub database: Database,
    pub bus: Bus,
    pub secret: Secret,
}

impl Backend {
    /// `service` names its schema. Each migration is a name, as in `V1__start`, and its SQL.
    pub async fn connect(
        service: &'static str,
        settings: &BackendSettings,
        migrations: &[(&str, &str)],
    ) -> Result<Self> {
        let (secret, tls) = (Secret::new(&settings.secret)?, tls(settings)?);
        let database = Database::connect(&settings.database_url, service, tls.clone(), migrations).await?;
        let backend = Self { database, bus: Bus::connect(&settings.nats_url, service, tls).await?, secret };
        spawn(outbox::relay(backend.clone()));
        Ok(backend)
    }

    /// Requests are served without NATS, so it does not decide readiness.
    pub async fn checks(&self) -> Vec<Check> {
        let postgres = async { self.database.client().await?.run("SELECT 1", &[]).await };
        vec![Check::required("postgres", postgres.await.is_ok()), Check::optional("nats", self.bus.is_connected())]
    }
}

fn tls(settings: &BackendSettings) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if let Some(path) = &settings.ca_file {
        let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let (added, _) =
            roots.add_parsable_certificates(read.with_context(|| format!("cannot read {}", path.display()))?);
        anyhow::ensure!(added > 0, "{} holds no PEM certificate", path.display());
    }
    let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth())
}
