//! A worker's report. It is finished in the background, so the worker can go on meanwhile.

use std::collections::BTreeSet;
use std::time::Instant;

use super::executor::Outcome;
use super::worker::Flow;
use super::{Reply, Report, Worker};
use crate::autograd::Parameter;
use crate::error::{Error, Result};
use crate::gpu::{Dtype, Magnitude};
use crate::kernels::{Site, note_magnitude, total_loss};

impl Worker {
    /// With `unscale`, the report holds the norm of the gradients that this worker owns.
    pub(super) fn report(&mut self, outcome: Outcome, unscale: Option<f32>) -> Flow {
        let squares = unscale.map(|unscale| {
            let start = Instant::now();
            let owned: Vec<_> =
                self.shards.pieces().map(|(_, target)| target.gradient.clone()).collect();
            let squares = self.kernels.squared_norm(&owned, unscale);
            self.timeline.submit(&mut self.kernels.stream, "norm".into(), start);
            self.kernels.stream.download(&[squares])
        });
        let stream = &self.kernels.stream;
        let mut report = Report {
            worked: outcome.used.is_some(),
            allocated_bytes: stream.allocated_bytes(),
            creations: stream.allocations() + stream.gpu().compiled() as u64,

            used: outcome.used.map(|used| self.news_of(used)).transpose()?.flatten(),
            ..Report::default()
        };
        for parameter in std::mem::take(&mut self.sync.overflowed) {
            match self.setup.wire {
                Dtype::F16 => {
                    _ = report.magnitudes.insert(Site::Wire(parameter.0), Magnitude::OVERFLOW)
                }
                _ => report.overflowed = true,
            }
        }
        let sites = self.kernels.sites.by_flag();
        let (flags, spans) = (self.kernels.stream.take_flags(), self.timeline.take());
        let (losses, replies) = (outcome.losses, self.mailbox.replies.clone());
        self.mailbox.spawn(async move {
            for stats in losses {
                report.loss += total_loss(&stats.await?);
            }
            if let Some(squares) = squares {
                report.squared_norm =
                    Dtype::F32.decode(&squares.await?).into_iter().map(f64::from).sum();
            }
            for (flag, magnitude) in flags.magnitudes().await? {
                match flag.number() {
                    Some(number) => {
                        note_magnitude(&mut report.magnitudes, sites[number], magnitude)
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

    /// The used parameters, unless the coordinator knows them already.
    fn news_of(&mut self, used: BTreeSet<Parameter>) -> Result<Option<Vec<Parameter>>> {
        let Some(graph) = &self.graph else {
            self.graph = self.setup.static_graph.then(|| used.clone());
            return Ok(Some(used.into_iter().collect()));
        };
        match graph.symmetric_difference(&used).next() {
            None => Ok(None),
            Some(&changed) => Err(Error::input(format!(
                "the graph is not static: replica {} {} {}, unlike in its first step. Leave out \
                 --static-graph",
                self.replica,
                if used.contains(&changed) { "used" } else { "did not use" },
                self.setup.model.spec(changed).name()
            ))),
        }
    }
}
