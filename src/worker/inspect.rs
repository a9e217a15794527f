//! The coordinator's access to a worker's weights and gradients between steps.

use std::ops::Range;

use sha2::{Digest, Sha256};

use super::worker::Flow;
use super::{Reply, Worker};
use crate::autograd::Parameter;
use crate::optim::Piece;

/// Read back at one time for a hash, which bounds the staging memory.
const HASHED_NUMBERS: usize = 4 << 20;

impl Worker {
    pub(super) fn rescale(&mut self, parameter: Parameter, numbers: &Range<usize>, factor: f32) {
        for (piece, _) in self.shards.pieces().filter(|(piece, _)| piece.parameter == parameter) {
            let numbers =
                numbers.start.max(piece.numbers.start)..numbers.end.min(piece.numbers.end);
            if !numbers.is_empty() {
                let gradient = self.gradient(&Piece { parameter, numbers });
                self.kernels.post_divide(&gradient, 1.0, None, factor);
            }
        }
    }

    pub(super) fn send_hashes(&mut self) -> Flow {
        self.wait_for(|worker| worker.sync.is_gathered(), || "the new weights".into())?;
        let mut hashes = Vec::new();
        for (&parameter, weight) in &self.weights {
            let (count, mut hash) = (self.setup.model.spec(parameter).stored_len(), Sha256::new());
            for start in (0..count).step_by(HASHED_NUMBERS) {
                let part = weight.working.flat(&(start..count.min(start + HASHED_NUMBERS)));
                hash.update(self.kernels.stream.download(&[part]).wait()?);
            }
            hashes.push((parameter, hash.finalize().into()));
        }
        self.mailbox.replies.send(Reply::Hashes(hashes));
        Ok(())
    }
}
