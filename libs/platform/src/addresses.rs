//! The settings by which services find each other.

use clap::Args;
use url::Url;

use crate::{Backend, Peer};

macro_rules! address {
    ($name:ident, $service:literal, $field:ident, $variable:literal, $usual:literal) => {
        #[derive(Args)]
        pub struct $name {
            #[arg(long, env = $variable, default_value = $usual, value_delimiter = ',', value_name = "URL")]
            #[arg(help = concat!("The ", $service, " service's replicas, separated by commas"))]
            $field: Vec<Url>,
        }

        impl $name {
            pub fn peer(&self, backend: &Backend) -> Peer {
                Peer::new($service, &self.$field, &backend.secret)
            }
        }
    };
}

address!(ExperimentsUrl, "experiments", experiments_url, "LUTHIER_EXPERIMENTS_URL", "http://127.0.0.1:7471");
address!(DatasetsUrl, "datasets", datasets_url, "LUTHIER_DATASETS_URL", "http://127.0.0.1:7472");
address!(ArtifactsUrl, "artifacts", artifacts_url, "LUTHIER_ARTIFACTS_URL", "http://127.0.0.1:7474");
address!(HubUrl, "hub", hub_url, "LUTHIER_HUB_URL", "http://127.0.0.1:7475");
