//! Carries out a change of plan between two steps.

use super::session::Session;
use crate::cluster::membership::Outcome;
use crate::config::PLAN;
use crate::error::Result;
use crate::events::ChangeCause;
use crate::placement::{Placer, Rebalancer};

/// New shares hold from the next step on. A move of layers is only prepared: its step is saved, and
/// the outcome then asks for the workers to be started again.
pub fn make_due_change(
    session: &mut Session,
    rebalancer: &mut Rebalancer,
    placer: &mut Placer,
) -> Result<Outcome> {
    let Some(proposed) = rebalancer.propose(placer, session.done()) else {
        return Ok(Outcome::Done);
    };
    let moves_layers = proposed.change.moves_layers;
    if moves_layers || rebalancer.has_undone_change() {
        if proposed.change.cause == ChangeCause::Replayed {
            // One more step under the old layout would give other bits.
            session.save_however_long_it_takes()?;
        } else {
            session.try_save()?;
        }
        if session.checkpointer.saved() != session.done() || session.stop.is_stopped() {
            rebalancer.abandon();
            return Ok(Outcome::Done);
        }
    }
    if moves_layers {
        rebalancer.accept(placer, proposed);
        return Ok(Outcome::SavedToMoveLayers);
    }
    session.trainer.set_shares(proposed.layout.plan.clone())?;
    rebalancer.accept(placer, proposed);
    let file = session.checkpointer.writer.folder.path()?.join(PLAN);
    let text = rebalancer.plan_text(placer, &file, session.done());
    session.store_plan(rebalancer.stored_plan(), &text);
    Ok(Outcome::Done)
}
