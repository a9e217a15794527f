//! A worker's life: it loads its layers, and then runs the coordinator's commands one by one.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::context::WorkerContext;
use super::copy::send_copy;
use super::event_loop::{EventLoop, Halt};
use super::executor::run_schedule;
use super::mailbox::Mailbox;
use super::protocol::{Command, Reply, StepRequest, Task};
use super::reporter::{ActionResults, Reporter};
use super::weight_cache::WeightCache;
use crate::error::Error;

pub(super) struct Worker {
    parts: EventLoop,
    reporter: Reporter,
}

impl Worker {
    /// A worker has a `cache` if and only if the coordinator is on another host.
    pub fn new(context: WorkerContext, mailbox: Mailbox, cache: Option<Arc<WeightCache>>) -> Self {
        Self { parts: EventLoop::new(context, mailbox, cache), reporter: Reporter::default() }
    }

    /// Works until it is stopped or fails. The coordinator is told of a failure, and of a panic too.
    pub fn run(mut self) {
        let ending = catch_unwind(AssertUnwindSafe(|| self.load().and_then(|()| self.serve())));
        let context = &self.parts.context;
        let error = match ending {
            Ok(Ok(()) | Err(Halt::Stop)) => return,
            Ok(Err(Halt::Failed(error))) => error,
            Ok(Err(Halt::WrongGuess)) => unreachable!("only forward passes run on a guess"),
            // wgpu panics on some faults of a device, after it has reported what they were.
            Err(_) => context.kernels.stream.gpu().check().err().unwrap_or_else(|| {
                Error::other(format!("worker {} panicked", context.assignment.rank))
            }),
        };
        context.replies.send(Reply::Failed(error));
    }

    /// Puts this worker's own layers onto its device, and replies that it is ready.
    fn load(&mut self) -> Result<(), Halt> {
        let parts = &mut self.parts;
        let setup = parts.context.assignment.setup.clone();
        parts.context.kernels.prove_overflow_is_seen()?;
        parts.context.kernels.sites.scales = setup.first_scales.clone();

        while let Some(request) = parts.weight_loader.request_next(&parts.context) {
            let name = setup.model.spec(request.parameter).tensor_of(&request.segment);
            parts.wait_until(|parts| parts.weight_loader.has_arrived(&request), || name.into())?;
            parts.context.heartbeat.beat(format!("loading {name}"));
            let values = parts.weight_loader.take(&request);
            parts.parameters.load(&mut parts.context, &request, &values)?;
        }
        // Rewriting the working weights raises the overflow flag of any that does not fit its scale.
        // A resumed run thereby starts with the flags that its last update had raised.
        let shards = parts.parameters.shards();
        shards.restore(&mut parts.context.kernels);
        parts.context.kernels.stream.finish()?;
        parts.context.replies.send(Reply::Ready { state_bytes: shards.state_bytes() });
        Ok(())
    }

    fn serve(&mut self) -> Result<(), Halt> {
        loop {
            let parts = &mut self.parts;
            match parts.next_command()? {
                Command::Run(request) => self.step(&request)?,
                Command::Conclude(verdict) => parts.apply_verdict(&verdict)?,
                Command::SetScales(scales) => {
                    if parts.parameters.set_scales(&mut parts.context.kernels, scales) {
                        parts.share_weights();
                    }
                }
                Command::Rescale(parameter, numbers, factor) => {
                    let kernels = &mut parts.context.kernels;
                    parts.parameters.multiply_gradient(kernels, parameter, &numbers, factor);
                }
                Command::ReportNorm(factor) => {
                    self.report(ActionResults::default(), Some(factor))?
                }
                Command::Copy(serial, wanted) => {
                    send_copy(&mut parts.context, parts.parameters.shards(), serial, wanted);
                }
                Command::Hash => self.send_hashes()?,
                Command::SetShares(plan) => {
                    let setup = &mut parts.context.assignment.setup;
                    *setup = setup.with_plan(Arc::unwrap_or_clone(plan));
                }
            }
        }
    }

    /// Runs this worker's part of a step, up to its report. The update follows with the verdict.
    fn step(&mut self, request: &StepRequest) -> Result<(), Halt> {
        let parts = &mut self.parts;

        // Without an optimizer barrier, this step starts before the previous one has its verdict.
        if let Some(guess) = &request.guess {
            parts.parameters.apply_guess(&mut parts.context, guess);
            parts.share_weights();
        }

        // The forward and backward passes. Reductions may start while they run.
        parts.context.kernels.sites.measures = request.measures_magnitudes;
        let results = run_schedule(parts, request)?;

        // A worker without actions has not waited for that verdict yet, and has nothing to redo.
        match parts.wait_for_verdict() {
            Ok(()) | Err(Halt::WrongGuess) => {}
            Err(halt) => return Err(halt),
        }
        if request.measures_magnitudes {
            parts.parameters.shards().measure(&mut parts.context.kernels);
        }

        let Task::Train { reduce: Some(factor), .. } = request.task else {
            return self.report(results, None);
        };
        parts.gradient_sync.note_backward_done();
        let is_reduced = |parts: &EventLoop| parts.gradient_sync.is_finished();
        parts.wait_until(is_reduced, || "the other workers' gradients".into())?;
        let norm_factor = factor / parts.parameters.loss_scale();
        self.report(results, Some(norm_factor))
    }

    fn report(&mut self, results: ActionResults, norm_factor: Option<f32>) -> Result<(), Halt> {
        let EventLoop { context, parameters, gradient_sync, .. } = &mut self.parts;
        let overflowed_sums = gradient_sync.take_overflowed();
        let shards = parameters.shards();
        Ok(self.reporter.send(context, shards, results, overflowed_sums, norm_factor)?)
    }

    fn send_hashes(&mut self) -> Result<(), Halt> {
        let parts = &mut self.parts;
        parts.wait_until(|parts| parts.weight_sync.is_finished(), || "the new weights".into())?;
        let hashes = parts.parameters.hashes(&mut parts.context)?;
        parts.context.replies.send(Reply::Hashes(hashes));
        Ok(())
    }
}
