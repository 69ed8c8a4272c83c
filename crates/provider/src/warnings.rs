//! Passes on the library's `tracing` warnings, for which a C program can have no subscriber.

use std::fmt::{self, Arguments};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// Gives each warning to a function, as one line.
pub struct Warnings<F>(pub F);

impl<F: Fn(Arguments<'_>) + 'static> Subscriber for Warnings<F> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut parts = Vec::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => parts.insert(0, format!("{value:?}")),
            name => parts.push(format!("{name}: {value:?}")),
        });
        self.0(format_args!("{}", parts.join("; ")));
    }

    // No span is enabled, so the rest is never called.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_one_line_and_lesser_events_are_dropped() {
        let (lines, heard) = std::sync::mpsc::channel();
        let warnings = Warnings(move |line: Arguments<'_>| lines.send(line.to_string()).unwrap());
        tracing::subscriber::with_default(warnings, || {
            tracing::debug!("routine");
            tracing::warn!(error = %"busy", qp = 7, "stuck");
        });
        assert_eq!(Vec::from_iter(heard.try_iter()), ["stuck; error: busy; qp: 7"]);
    }
}
