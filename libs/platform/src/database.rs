//! Postgres: a pool confined to one schema, and its migrations.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use deadpool_postgres::{Client, GenericClient, Manager, Pool, Runtime};
use refinery_core::{Migration, Runner};
use tokio_postgres::{
    Config, Row,
    config::{Host, SslMode},
    error::DbError,
    types::ToSql,
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::ApiResult;

const CONNECTIONS: usize = 12;
const PATIENCE: Duration = Duration::from_secs(10);
const START_TRIES: u32 = 150;
const SHARED_MIGRATIONS: [(&str, &str); 1] = [("V1__shared", include_str!("../migrations/V1__shared.sql"))];

#[derive(Clone)]
pub struct Database(Pool);

impl Database {
    pub(crate) async fn connect(
        url: &str,
        schema: &str,
        tls: rustls::ClientConfig,
        migrations: &[(&str, &str)],
    ) -> Result<Self> {
        // The certificate and the name are always verified, so these modes are one.
        let url = url.replace("sslmode=verify-full", "sslmode=require").replace("sslmode=verify-ca", "sslmode=require");
        let mut config: Config = url.parse().context("cannot read the database URL")?;
        if config.get_ssl_mode() == SslMode::Prefer {
            config.ssl_mode(if config.get_hosts().iter().all(is_local) { SslMode::Disable } else { SslMode::Require });
        }
        // A frozen service must not keep its locks, and compiling a query takes longer than any of ours runs.
        let options = format!(
            "{} -c search_path={schema} -c idle_in_transaction_session_timeout=60s -c jit=off -c client_min_messages=warning",
            config.get_options().unwrap_or_default()
        );
        config
            .options(options)
            .application_name(format!("luthier-{schema}"))
            .tcp_user_timeout(PATIENCE)
            .keepalives_idle(PATIENCE);
        let pool = Pool::builder(Manager::new(config, MakeRustlsConnect::new(tls))).max_size(CONNECTIONS);
        let pool = pool.runtime(Runtime::Tokio1).wait_timeout(Some(PATIENCE)).create_timeout(Some(PATIENCE)).build()?;

        let mut tries = 0;
        let client = loop {
            match pool.get().await.map_err(anyhow::Error::from) {
                Ok(client) => break client,
                Err(error) if tries == START_TRIES || is_final(&error) => {
                    return Err(error.context("cannot connect to Postgres"));
                }
                Err(error) if tries % 25 == 0 => tracing::warn!(cause = %error.root_cause(), "waiting for Postgres"),
                Err(_) => {}
            }
            tries += 1;
            tokio::time::sleep(Duration::from_millis(200)).await;
        };
        migrate(client, schema, migrations).await.with_context(|| format!("cannot migrate the schema `{schema}`"))?;
        Ok(Self(pool))
    }

    pub async fn client(&self) -> ApiResult<Client> {
        Ok(self.0.get().await?)
    }
}

/// A wrong password, database or certificate, which waiting will not mend.
fn is_final(error: &anyhow::Error) -> bool {
    let cause = error.root_cause();
    let is_refusal =
        cause.downcast_ref::<DbError>().is_some_and(|error| ["28", "3D"].contains(&&error.code().code()[..2]));
    is_refusal
        || cause.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::InvalidData)
}

fn is_local(host: &Host) -> bool {
    let Host::Tcp(name) = host else { return true };
    name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Replicas that start together take turns. A schema that a later release has migrated is refused.
async fn migrate(client: Client, schema: &str, own: &[(&str, &str)]) -> Result<()> {
    // Closing the connection releases the lock.
    let mut client = Client::take(client);
    client.execute("SELECT pg_advisory_lock(hashtext('luthier migrations'))", &[]).await?;
    client.batch_execute(&format!("CREATE SCHEMA IF NOT EXISTS {schema}")).await?;
    for (table, migrations) in [("shared_migrations", &SHARED_MIGRATIONS[..]), ("migrations", own)] {
        let migrations: Vec<_> =
            migrations.iter().map(|(name, sql)| Migration::unapplied(name, sql)).collect::<Result<_, _>>()?;
        let mut runner = Runner::new(&migrations).set_grouped(true);
        // refinery looks for its table in every schema, so each service's has a name of its own.
        runner.set_migration_table_name(format!("{schema}_{table}")).run_async(&mut *client).await?;
    }
    Ok(())
}

pub type Values<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Statements that are prepared once for each connection.
#[allow(async_fn_in_trait)]
pub trait Sql: GenericClient {
    async fn rows(&self, sql: &str, values: Values<'_>) -> ApiResult<Vec<Row>> {
        Ok(self.query(&self.prepare_cached(sql).await?, values).await?)
    }

    async fn row(&self, sql: &str, values: Values<'_>) -> ApiResult<Option<Row>> {
        Ok(self.rows(sql, values).await?.pop())
    }

    /// The number of rows that it touched.
    async fn run(&self, sql: &str, values: Values<'_>) -> ApiResult<u64> {
        Ok(self.execute(&self.prepare_cached(sql).await?, values).await?)
    }
}

impl<T: GenericClient> Sql for T {}
