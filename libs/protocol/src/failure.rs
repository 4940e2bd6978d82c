//! An error as the user sees it, and whether their input caused it.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    pub fault: Fault,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// The recipe, data, model or arguments must change.
    Input,
    /// The numbers left the finite range, as they would again.
    Divergence,
    /// Memory, disk or the network: another try, or another machine, may succeed.
    Machine,
}

impl Failure {
    pub fn diverged(what: &str) -> Self {
        Self { message: format!("{what}; try a lower training.learning_rate"), fault: Fault::Divergence }
    }
}

impl From<&anyhow::Error> for Failure {
    fn from(error: &anyhow::Error) -> Self {
        let fault = error.downcast_ref::<Self>().map_or(Fault::Machine, |failure| failure.fault);
        Self { message: format!("{error:#}"), fault }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

pub trait BadInput<T> {
    /// Blames any error on the user's input, unless the disk was full.
    fn bad_input(self) -> anyhow::Result<T>;
}

impl<T> BadInput<T> for anyhow::Result<T> {
    fn bad_input(self) -> anyhow::Result<T> {
        self.map_err(|error| {
            let cause = error.root_cause().downcast_ref::<std::io::Error>();
            let is_full = cause.is_some_and(|cause| cause.kind() == std::io::ErrorKind::StorageFull);
            Failure { message: format!("{error:#}"), fault: if is_full { Fault::Machine } else { Fault::Input } }.into()
        })
    }
}
