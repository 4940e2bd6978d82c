//! An error as the user sees it, and whether their input caused it.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    /// The recipe, data, model or arguments must change; trying again will not help.
    pub bad_input: bool,
}

impl From<&anyhow::Error> for Failure {
    fn from(error: &anyhow::Error) -> Self {
        let bad_input = error.downcast_ref::<Self>().is_some_and(|failure| failure.bad_input);
        Self { message: format!("{error:#}"), bad_input }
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
            let bad_input = cause.is_none_or(|cause| cause.kind() != std::io::ErrorKind::StorageFull);
            Failure { message: format!("{error:#}"), bad_input }.into()
        })
    }
}
