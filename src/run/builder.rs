//! The public [`Run`]: what a program hands in, and what it gets back.

use std::path::PathBuf;
use std::sync::Arc;

use super::coordinator::Coordinator;
use super::data_source::OwnExamples;
use super::finished;
use super::job::{Job, PreparedRun};
use crate::cluster::{Launcher, Listener};
use crate::config::RunSettings;
use crate::data::Example;
use crate::error::{Error, Result};
use crate::events::{self, Event, EventSink};
use crate::model::Model;
use crate::setting::{HOSTS, LISTEN};
use crate::status::StatusBoard;
use crate::stop::StopToken;

/// All that `motley train` does: data, checkpoints, resume, evaluation, other hosts and recovery.
///
/// It prints nothing, and handles no signal unless its [`StopToken`] asks for that.
///
/// ```no_run
/// use motley::{Run, RunSettings};
///
/// let mut settings = RunSettings::default();
/// settings.model = Some("HuggingFaceTB/SmolLM2-135M-Instruct".into());
/// settings.data = vec!["chats.jsonl".into()];
/// settings.lora_rank = Some(16);
/// settings.out = Some("runs/chat".into());
/// settings.resume = true;
/// Run::new(settings).on_event(|event| eprintln!("{event}")).train()?;
/// # Ok::<(), motley::Error>(())
/// ```
#[must_use = "nothing happens before `train`"]
pub struct Run {
    settings: RunSettings,
    model: Option<Model>,
    examples: OwnExamples,
    events: EventSink,
    stop: StopToken,
}

/// How a run has ended well.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RunOutcome {
    /// It has taken all its steps, or has stopped early.
    #[non_exhaustive]
    Trained {
        /// The folder of the model or the adapter, within the run's folder.
        result: PathBuf,
        /// It is the same for two runs only if their last weights are, bit for bit.
        weight_hash: String,
    },
    /// A launcher has started this process, and not as its first task, which has the result.
    LentDevices,
}

impl Run {
    /// Nothing is checked or opened before [`train`](Self::train).
    pub fn new(settings: RunSettings) -> Self {
        Self {
            settings,
            model: None,
            examples: OwnExamples::default(),
            events: EventSink::default(),
            stop: StopToken::new(),
        }
    }

    /// Trains this model, and the settings must then name none. One from [`Model::new`] stays on
    /// this host, and takes [examples](Self::with_examples) instead of files.
    pub fn with_model(self, model: Model) -> Self {
        Self { model: Some(model), ..self }
    }

    /// Trains on these examples, instead of on data files. A resumed run needs the same again.
    pub fn with_examples(mut self, examples: Vec<Example>) -> Self {
        self.examples.training = Some(examples);
        self
    }

    /// Evaluates on these examples, instead of on held-out files.
    pub fn with_held_out_examples(mut self, examples: Vec<Example>) -> Self {
        self.examples.held_out = Some(examples);
        self
    }

    /// Sends its events here, instead of to the [process's sink](crate::set_event_sink). They come
    /// from any thread, which waits for `sink` to return.
    pub fn on_event(self, sink: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Self { events: EventSink::new(sink), ..self }
    }

    /// Once `stop` is stopped, the run saves its last step and fails as
    /// [`Interrupted`](crate::ErrorKind::Interrupted).
    pub fn with_stop_token(self, stop: StopToken) -> Self {
        Self { stop, ..self }
    }

    /// Trains to the last step, and writes the result. Under torchrun, mpirun or srun, every task
    /// calls this, and the first one coordinates.
    pub fn train(self) -> Result<RunOutcome> {
        let board = StatusBoard::default();
        let observer = board.clone();
        self.events.clone().observed_by(move |event| observer.note(event)).scope(|| {
            let mut listener = match Launcher::detect(&self.settings.cluster)? {
                Some(launcher) if launcher.rank > 0 => {
                    self.settings.check_without_files()?;
                    launcher.serve(&self.settings, &self.stop)?;
                    return Ok(RunOutcome::LentDevices);
                }
                // Before any other check, so that the other tasks hear why if one fails.
                Some(launcher) => {
                    Some(Arc::new(launcher.listen(&self.settings, &self.stop, &board)?))
                }
                None => None,
            };
            let outcome = self.coordinate(&mut listener, &board);
            board.end(outcome.as_ref().err());
            if let Some(listener) = listener {
                listener.close(outcome.as_ref().err());
            }
            outcome
        })
    }

    /// If other hosts may join with a ticket, this opens the `listener` for them.
    fn coordinate(
        self,
        listener: &mut Option<Arc<Listener>>,
        board: &StatusBoard,
    ) -> Result<RunOutcome> {
        let has_other_hosts = listener.is_some() || self.settings.cluster.issues_ticket();
        if has_other_hosts && self.model.as_ref().is_some_and(|model| model.origin.is_none()) {
            return Err(Error::input(format!(
                "a model of your own is code, which cannot be sent to other hosts. Leave out {HOSTS} \
                 and {LISTEN}, and start one task under a launcher"
            )));
        }
        let objective = self.model.as_ref().and_then(|model| model.objective.as_ref());
        if has_other_hosts && objective.is_some() {
            return Err(Error::input(format!(
                "an objective of your own is code, which cannot be sent to other hosts. Leave out \
                 {HOSTS} and {LISTEN}, and start one task under a launcher"
            )));
        }
        let PreparedRun { job, folder, checkpoint } =
            Job::prepare(self.settings, self.model, self.examples)?;
        let run = folder.path()?;
        let earlier =
            checkpoint.as_ref().and_then(|last| finished::earlier_result(&job, &run, last));
        let result = match earlier {
            Some(result) => {
                events::emit(Event::FinishedEarlier { step: result.last_step });
                result.announce();
                result
            }
            None => {
                Coordinator::new(&job, folder, checkpoint, listener, self.stop, board)?.run()?
            }
        };
        Ok(RunOutcome::Trained { result: result.folder, weight_hash: result.weight_hash })
    }
}
