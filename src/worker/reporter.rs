//! Makes a worker's report. The numbers are read back from the device in the background, so the
//! worker can go on meanwhile.

use std::collections::BTreeSet;
use std::time::Instant;

use super::context::WorkerContext;
use super::protocol::{PairScore, Reply, Report};
use super::setup::Assignment;
use crate::autograd::Parameter;
use crate::error::{Error, Result};
use crate::gpu::{Download, Dtype, Magnitude};
use crate::kernels::{ExpertUse, Site, note_magnitude, total_loss};
use crate::optim::Shards;
use crate::setting::STATIC_GRAPH;

/// What the actions of a step leave for its report.
#[derive(Default)]
pub(super) struct ActionResults {
    pub losses: Vec<Download>,
    pub pair_scores: Vec<PairScore>,
    pub expert_tallies: Vec<Download>,
    /// The parameters that got a gradient. `None` if no backward pass ran.
    pub used: Option<BTreeSet<Parameter>>,
}

#[derive(Default)]
pub(super) struct Reporter {
    /// With a static graph, the parameters that the first step used. Every later step must use them.
    static_parameters: Option<BTreeSet<Parameter>>,
}

impl Reporter {
    /// Sends a report once the device has finished the work that was submitted so far.
    ///
    /// `overflowed_sums` are the parameters whose reduction overflowed. With a `norm_factor`, the
    /// report holds the squared norm of the gradients in `shards`, each multiplied by that factor.
    pub fn send(
        &mut self,
        context: &mut WorkerContext,
        shards: &Shards,
        results: ActionResults,
        overflowed_sums: BTreeSet<Parameter>,
        norm_factor: Option<f32>,
    ) -> Result<()> {
        let squares = norm_factor.map(|factor| start_squared_norm(context, shards, factor));
        let stream = &context.kernels.stream;
        let mut report = Report {
            pair_scores: results.pair_scores,
            worked: results.used.is_some(),
            allocated_bytes: stream.allocated_bytes(),
            offloaded_bytes: stream.host_bytes(),
            creations: stream.allocations() + stream.gpu().compiled() as u64,
            ..Report::default()
        };
        if let Some(used) = results.used {
            report.used = self.parameters_to_list(&context.assignment, used)?;
        }
        for parameter in overflowed_sums {
            if context.assignment.setup.wire == Dtype::F16 {
                report.magnitudes.insert(Site::Wire(parameter.0), Magnitude::OVERFLOW);
            } else {
                report.overflowed = true;
            }
        }

        let sites = context.kernels.sites.by_flag();
        let flags = context.kernels.stream.take_flags();
        let spans = context.spans.take();
        let losses = results.losses;
        let expert_tallies = results.expert_tallies;
        let replies = context.replies.clone();
        context.spawner.spawn(async move {
            for loss in losses {
                report.loss += total_loss(&loss.await?);
            }
            for tally in expert_tallies {
                report.expert_use.add(&ExpertUse::from_tally(&tally.await?));
            }
            if let Some(squares) = squares {
                let squares = Dtype::F32.decode(&squares.await?);
                report.squared_norm = squares.into_iter().map(f64::from).sum();
            }
            for (flag, magnitude) in flags.magnitudes().await? {
                match flag.number() {
                    Some(number) => {
                        note_magnitude(&mut report.magnitudes, sites[number], magnitude);
                    }
                    None => report.overflowed = true,
                }
            }
            report.spans = spans.await;
            replies.send(Reply::Report(report));
            Ok(None)
        });
        Ok(())
    }

    /// Returns the `used` parameters, unless the graph is static and the coordinator knows them
    /// already. Fails if a graph that was declared static has changed.
    fn parameters_to_list(
        &mut self,
        assignment: &Assignment,
        used: BTreeSet<Parameter>,
    ) -> Result<Option<Vec<Parameter>>> {
        let Some(expected) = &self.static_parameters else {
            self.static_parameters = assignment.setup.static_graph.then(|| used.clone());
            return Ok(Some(used.into_iter().collect()));
        };
        match expected.symmetric_difference(&used).next() {
            None => Ok(None),
            Some(&changed) => Err(Error::input(format!(
                "the graph is not static: replica {} {} {}, unlike in its first step. Leave out \
                 {STATIC_GRAPH}",
                assignment.replica,
                if used.contains(&changed) { "used" } else { "did not use" },
                assignment.setup.model.spec(changed).name()
            ))),
        }
    }
}

/// Starts to read back partial sums of the squares of the gradients in `shards`, times `factor`.
fn start_squared_norm(context: &mut WorkerContext, shards: &Shards, factor: f32) -> Download {
    let start = Instant::now();
    let gradients: Vec<_> = shards.fragments().map(|(_, target)| target.gradient.clone()).collect();
    let squares = context.kernels.squared_norm(&gradients, factor);
    context.submit("norm", start);
    context.kernels.stream.download(&[squares])
}
