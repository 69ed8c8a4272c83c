//! The lines that `--explain` prints.

use anyhow::Result;

/// The lines that have yet to be shown.
#[derive(Default)]
pub struct Explanations(pub Vec<String>);

impl Explanations {
    /// A well-formed request of a program broke a rule.
    pub fn broken_rule(&mut self, message: String) {
        self.0.push(message);
    }

    /// Notes an error, which means that the driver or the provider wrote something unusable.
    pub fn check<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.0.push(format!("malformed: {error:#}"))).ok()
    }
}
