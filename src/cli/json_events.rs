//! `train --json`: each event as a JSON object on a line of standard output, and last the outcome.

use std::sync::Mutex;

use serde::Serialize;
use serde_json::json;

use super::console::{warn, write_json_line};
use crate::error::Result;
use crate::events::Event;
use crate::run::RunOutcome;
use crate::threads::lock;

#[derive(Default)]
pub struct JsonEvents {
    /// Set by the outcome, which must stay the last line, or by a failure, which may leave half a line.
    has_ended: Mutex<bool>,
}

impl JsonEvents {
    pub fn print(&self, event: &Event) {
        // A bar moves many times a second.
        if !matches!(event, Event::TaskAdvanced { .. }) {
            self.write(&line_of_event(event), false);
        }
    }

    pub fn end_with(&self, outcome: &Result<RunOutcome>) {
        self.write(&line_of_outcome(outcome), true);
    }

    fn write(&self, line: &str, is_last: bool) {
        let mut has_ended = lock(&self.has_ended);
        if *has_ended {
            return;
        }
        let written = write_json_line(line);
        *has_ended = is_last || written.is_err();
        if let Err(cause) = written {
            warn(format_args!("cannot print events: {cause}. The run goes on without them"));
        }
    }
}

fn line_of_event(event: &Event) -> String {
    #[derive(Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        event: &'a Event,
        message: &'a str,
    }
    let message = &event.to_string();
    // JSON cannot hold a path that is not Unicode.
    serde_json::to_string(&Line { event, message })
        .unwrap_or_else(|_| json!({"event": "other", "message": message}).to_string())
}

fn line_of_outcome(outcome: &Result<RunOutcome>) -> String {
    let line = match outcome {
        Ok(RunOutcome::Trained { result, weight_hash, .. }) => {
            json!({"event": "result", "folder": result.to_string_lossy(), "weight_hash": weight_hash})
        }
        Ok(RunOutcome::LentDevices) => {
            json!({"event": "result", "folder": null, "weight_hash": null})
        }
        Err(error) => json!({"event": "error", "kind": error.kind(), "message": error.to_string()}),
    };
    line.to_string()
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::events::{LongTask, StepRecord, Warning};

    fn fields(event: Event) -> Value {
        let mut line: Value = serde_json::from_str(&line_of_event(&event)).unwrap();
        assert_eq!(line.as_object_mut().unwrap().remove("message").unwrap(), event.to_string());
        line
    }

    #[test]
    fn an_event_of_any_shape_is_one_object_with_its_name() {
        assert_eq!(fields(Event::DataChanged), json!({"event": "data_changed"}));
        assert_eq!(
            fields(Event::Warning(Warning::MostStepsSkipped { applied: 1, steps: 9 })),
            json!({"event": "warning", "kind": "most_steps_skipped", "applied": 1, "steps": 9})
        );
        assert_eq!(
            fields(Event::TaskStarted { task: LongTask::Tokenize, done: 0, total: 2 }),
            json!({"event": "task_started", "task": {"kind": "tokenize"}, "done": 0, "total": 2})
        );
    }

    #[test]
    fn a_number_that_is_not_finite_is_null() {
        assert_eq!(
            fields(Event::Evaluated { step: 3, loss: f64::NAN }),
            json!({"event": "evaluated", "step": 3, "loss": null})
        );
        let step = StepRecord { grad_norm: Some(f64::INFINITY), ..StepRecord::default() };
        assert_eq!(fields(Event::Step(step)).get("grad_norm"), Some(&Value::Null));
    }

    #[cfg(unix)]
    #[test]
    fn an_event_with_a_path_that_is_not_unicode_keeps_its_message() {
        let name: std::ffi::OsString = std::os::unix::ffi::OsStringExt::from_vec(vec![0xff]);
        assert_eq!(
            fields(Event::RunFolderOpened { folder: name.into() }),
            json!({"event": "other"})
        );
    }
}
