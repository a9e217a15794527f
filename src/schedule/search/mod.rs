//! The search for a fast schedule on given costs, behind `zb` and `zb-v`.

mod dispatch;
mod polish;
mod recipe;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use self::dispatch::dispatch;
use self::recipe::Recipe;
use super::costs::Pipeline;
use super::simulate::{Simulator, faster};
use super::{Rows, Work};

struct Best {
    rows: Rows,
    step_time: f64,
    floor: f64,
}

impl Best {
    fn offer(&mut self, step_time: f64, rows: impl FnOnce() -> Rows) {
        if faster(step_time, self.step_time) {
            (self.rows, self.step_time) = (rows(), step_time);
        }
    }

    fn is_optimal(&self) -> bool {
        !faster(self.floor, self.step_time)
    }
}

pub(super) fn search(pipeline: &Pipeline, rivals: impl IntoIterator<Item = Rows>) -> Rows {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let floor = pipeline.busy().into_iter().fold(0.0, f64::max);
    let mut best = Best { rows: Rows::new(), step_time: f64::INFINITY, floor };
    let n = pipeline.slots();
    let _ = Work::Forward;
    let mut start: Option<(Recipe, f64)> = None;
    for recipe in Recipe::guesses(pipeline) {
        if let Some((rows, time)) = dispatch(pipeline, &recipe) {
            best.offer(time, || rows);
            if start.as_ref().is_none_or(|(_, t)| faster(time, *t)) {
                start = Some((recipe, time));
            }
        }
    }
    let (mut recipe, mut time) = start.expect("the first guess runs");
    for _ in 0..n.min(5_000_000 / n) {
        if best.is_optimal() {
            break;
        }
        let next = recipe.varied(floor, time, &mut rng);
        if let Some((rows, next_time)) = dispatch(pipeline, &next)
            && !faster(time, next_time)
        {
            best.offer(next_time, || rows);
            (recipe, time) = (next, next_time);
        }
    }
    for rows in rivals {
        let time = Simulator::default().run(pipeline, &rows).expect("rivals run");
        best.offer(time, || rows);
    }
    polish::polish(pipeline, &mut best, (2 * n).min(10_000_000 / n), &mut rng);
    best.rows
}
