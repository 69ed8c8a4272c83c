//! A problem, with its remedy.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    /// Programs cannot work.
    Error,
    /// Some programs, or some peers, will not.
    Warning,
    /// Nothing is wrong.
    Note,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    severity: Severity,
    /// Scripts may rely on this, but not on the words.
    pub code: &'static str,
    problem: String,
    remedy: String,
}

impl Finding {
    pub fn error(code: &'static str, problem: impl ToString, remedy: impl ToString) -> Self {
        Self {
            severity: Severity::Error,
            code,
            problem: problem.to_string(),
            remedy: remedy.to_string(),
        }
    }

    pub fn warning(code: &'static str, problem: impl ToString, remedy: impl ToString) -> Self {
        Self { severity: Severity::Warning, ..Self::error(code, problem, remedy) }
    }

    pub fn note(code: &'static str, problem: impl ToString, remedy: impl ToString) -> Self {
        Self { severity: Severity::Note, ..Self::error(code, problem, remedy) }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

#[derive(Default, Serialize)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn add(&mut self, finding: Finding) {
        self.0.push(finding);
    }

    pub fn has_error(&self) -> bool {
        self.0.iter().any(Finding::is_error)
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|finding| {
            let severity = format!("{:?}", finding.severity).to_lowercase();
            writeln!(f, "  {severity}[{}]: {}", finding.code, finding.problem)?;
            writeln!(f, "    -> {}", finding.remedy)
        })
    }
}
