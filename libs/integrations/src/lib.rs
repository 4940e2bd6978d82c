//! The outside services that a run may use, called by whoever supervises its engine. An address always comes with
//! its credentials and never from the recipe, so that a recipe cannot send a key elsewhere.

mod http;
mod judge;
mod mlflow;

use std::cell::Cell;

use anyhow::{Result, ensure};
use luthier_fetch::{Network, data::Credentials};
use luthier_protocol::Event;
use luthier_recipe::Recipe;

use self::{http::Endpoint, mlflow::Tracker};

pub struct Integrations {
    judge: Option<Endpoint>,
    tracker: Option<Tracker>,
    /// Why the tracker could not start, until that has been said.
    warning: Cell<Option<String>>,
}

/// Refuses a recipe whose judge or tracker has no address.
pub fn check(recipe: &Recipe, credentials: &Credentials) -> Result<()> {
    let place = "in the environment, or on the platform in the experiment's secret";
    ensure!(
        recipe.evaluation.judge.is_none() || judge::address(credentials).is_some(),
        "evaluation.judge needs OPENAI_API_KEY, or OPENAI_BASE_URL for another server, {place}"
    );
    ensure!(
        recipe.tracking.mlflow.is_none() || credentials.get(mlflow::ADDRESS).is_some(),
        "tracking.mlflow needs {} {place}",
        mlflow::ADDRESS
    );
    Ok(())
}

/// Those of the credentials that the recipe has a use for.
pub fn needed(recipe: &Recipe, mut credentials: Credentials) -> Credentials {
    let uses = [("OPENAI_", recipe.evaluation.judge.is_some()), ("MLFLOW_", recipe.tracking.mlflow.is_some())];
    credentials.0.retain(|name, _| uses.iter().any(|(prefix, is_used)| *is_used && name.starts_with(prefix)));
    credentials
}

impl Integrations {
    /// `run` names the run, the same each time that it resumes.
    pub fn start(recipe: &Recipe, run: &str, credentials: Credentials, network: Network) -> Result<Self> {
        check(recipe, &credentials)?;
        let judge = recipe.evaluation.judge.as_ref().map(|_| judge::endpoint(&credentials, &network)).transpose()?;
        let tracker =
            recipe.tracking.mlflow.as_ref().map(|_| Tracker::start(recipe, run, &credentials, &network)).transpose();
        let warning =
            tracker.as_ref().err().map(|error| format!("MLflow gets no metrics, and the run goes on: {error:#}"));
        Ok(Self { judge, tracker: tracker.unwrap_or_default(), warning: warning.into() })
    }

    /// For each prompt, the reply or why there is none.
    pub async fn judge(&self, model: &str, prompts: &[String]) -> Vec<Result<String, String>> {
        match &self.judge {
            Some(endpoint) => judge::ask_all(endpoint, model, prompts).await,
            None => vec![Err("the recipe has no judge".into()); prompts.len()],
        }
    }

    /// Never waits. Gives a warning, once, if the tracker cannot be reached.
    pub fn observe(&self, event: &Event) -> Option<String> {
        self.warning.take().or_else(|| self.tracker.as_ref()?.observe(event))
    }

    /// Waits a little for the tracker, and gives a warning if it lacks anything.
    pub async fn finish(self) -> Option<String> {
        self.tracker?.finish().await
    }
}
