//! Broken rules, in words: the help that hardware never gives.

use std::fmt;

/// A rule of the device that a program or its provider broke.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// What kind of rule it was.
    pub kind: ViolationKind,
    /// The queue and request at fault, and the rule.
    pub message: String,
}

/// Who is to blame for a [`Violation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ViolationKind {
    /// A well-formed request broke a rule of verbs: a bad key, say, or no receive posted.
    Request,
    /// A WQE, retransmit entry or doorbell was malformed, which no correct provider allows.
    Malformed,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
