//! Improves a simulated layout by small changes that keep its devices.

use itertools::Itertools;

use super::candidate::{CandidateBuilder, Draft, LayoutOptions};
use super::context::PlanningContext;
use super::finalist::{Finalist, Scheduling, evaluate};
use super::simulate::simulate;
use super::split::{cuts_of, move_layer};
use crate::schedule::is_faster;

/// The margin for slow devices may lengthen a step by this factor.
const MARGIN_PRICE: f64 = 1.01;
/// Examples move between replicas in lots of this part of a share, or one by one.
const LOTS_IN_A_SHARE: usize = 200;
/// Examples move from one of this many replicas that end last to one of as many that end first.
const TRADING_REPLICAS: usize = 3;

/// Returns the best variation of a layout that is found with this effort.
pub fn refine(builder: &CandidateBuilder, start: Finalist, effort: usize) -> Finalist {
    let fastest = climb(builder, start, effort / 2, None, |finalist| finalist.cost);
    let fastest = with_searched_schedules(builder, fastest, effort / 3);
    with_margin(builder, fastest, effort / 6)
}

/// Takes any small change that lowers `measure`, until there is none. A change may cost up to
/// `limit`, or else no more than the layout that it replaces.
fn climb(
    builder: &CandidateBuilder,
    mut best: Finalist,
    effort: usize,
    limit: Option<f64>,
    measure: impl Fn(&Finalist) -> f64,
) -> Finalist {
    let has_budget = builder.context.effort_budget(effort);
    let mut seen = vec![(best.draft.layout.clone(), best.draft.expects_queues)];
    let mut least = measure(&best);
    while has_budget() {
        let limit = limit.unwrap_or(best.cost);
        let with_other_queues =
            Draft { expects_queues: !best.draft.expects_queues, ..best.draft.clone() };
        let changes = std::iter::once(with_other_queues)
            .chain(with_moved_examples(builder, &best))
            .chain(with_other_barrier(builder, &best.draft))
            .chain(with_moved_layers(builder, &best))
            .chain(with_other_windows(builder, &best))
            .chain(with_other_sizes(builder, &best.draft));
        let better = changes.take_while(|_| has_budget()).find_map(|draft| {
            builder.context.spend_effort(seen.len() + 10 * draft.layout.replicas.len());
            let key = (draft.layout.clone(), draft.expects_queues);
            if seen.contains(&key) {
                return None;
            }
            seen.push(key);
            let tried = evaluate(builder, draft, Scheduling::Quick(&best.replicas), limit);
            let tried = tried.filter(|tried| tried.cost <= limit)?;
            Some((measure(&tried), tried)).filter(|&(measured, _)| is_faster(measured, least))
        });
        let Some(better) = better else { break };
        (least, best) = better;
    }
    best
}

/// Searches longer for the schedules, with a barrier and without.
fn with_searched_schedules(builder: &CandidateBuilder, best: Finalist, effort: usize) -> Finalist {
    let scheduling = Scheduling::Thorough(effort / 2);
    let has_budget = builder.context.effort_budget(effort);
    let drafts = [best.draft.clone()].into_iter().chain(with_other_barrier(builder, &best.draft));
    let searched = drafts
        .take_while(|_| has_budget())
        .filter_map(|draft| evaluate(builder, draft, scheduling, best.cost));
    let searched: Vec<_> = searched.collect();
    Finalist::best([best].into_iter().chain(searched)).expect("there is a layout")
}

/// Moves work off slow devices, as far as that costs little and would pay if they were slower still.
fn with_margin(builder: &CandidateBuilder, best: Finalist, effort: usize) -> Finalist {
    let context = builder.context;
    let speeds = best.draft.layout.devices().map(|device| context.devices[device].speed);
    let (slowest, fastest) = speeds.minmax().into_option().expect("a device");
    if context.hardware.margin_exponent == 0.0 || slowest == fastest {
        return best;
    }
    let cautious = PlanningContext::new(context.workload, context.hardware).with_margin(fastest);
    let cost_with_margin = |finalist: &Finalist| {
        let before = cautious.effort_spent();
        let seconds = simulate(&cautious, &finalist.scheduled()).step_seconds;
        context.spend_effort(cautious.effort_spent() - before);
        builder.cost(&finalist.draft.layout, seconds)
    };
    let limit = MARGIN_PRICE * best.cost;
    climb(builder, best, effort, Some(limit), cost_with_margin)
}

/// The replicas, from the one that ends last to the one that ends first.
fn slowest_first(best: &Finalist) -> Vec<usize> {
    let seconds = |index: usize| best.replicas[index].seconds;
    (0..best.replicas.len()).sorted_by(|&a, &b| seconds(b).total_cmp(&seconds(a))).collect()
}

/// Yields the layouts in which a replica gives a few examples to one that ends early.
fn with_moved_examples<'a>(
    builder: &'a CandidateBuilder,
    best: &'a Finalist,
) -> impl Iterator<Item = Draft> {
    let order = slowest_first(best);
    let givers = order.iter().copied().take(TRADING_REPLICAS).collect_vec();
    let receivers = order.iter().copied().rev().take(TRADING_REPLICAS).collect_vec();
    givers.into_iter().cartesian_product(receivers).filter_map(move |(from, to)| {
        let given = best.draft.layout.replicas[from].examples;
        if from == to || given < 2 {
            return None;
        }
        let mut draft = best.draft.clone();
        let lot = (given / LOTS_IN_A_SHARE).max(1);
        draft.layout.replicas[from].examples -= lot;
        draft.layout.replicas[to].examples += lot;
        let has_room = draft.layout.replicas[to].examples <= builder.most_examples(draft.options);
        builder.with_savings(draft, [from, to]).filter(|_| has_room)
    })
}

fn with_other_barrier(builder: &CandidateBuilder, draft: &Draft) -> impl Iterator<Item = Draft> {
    builder.pins.barrier.is_none().then_some(draft).into_iter().filter_map(|draft| {
        let mut draft = draft.clone();
        draft.options.barrier ^= true;
        draft.layout.barrier ^= true;
        let all = 0..draft.layout.replicas.len();
        builder.with_savings(draft, all)
    })
}

/// Yields the layouts with one layer moved to another stage, nearest stages first. Replicas that
/// are cut alike also change together, because a step is no shorter until all of them are.
fn with_moved_layers<'a>(
    builder: &'a CandidateBuilder,
    best: &'a Finalist,
) -> impl Iterator<Item = Draft> {
    let replicas = &best.draft.layout.replicas;
    slowest_first(best).into_iter().flat_map(move |index| {
        let cuts = cuts_of(&replicas[index].stages);
        let alike = replicas.iter().positions(|other| cuts_of(&other.stages) == cuts).collect_vec();
        let stages = cuts.len() - 1;
        let pairs =
            (1..stages).flat_map(move |gap| (gap..stages).map(move |late| (late - gap, late)));
        let moves = pairs.flat_map(|(early, late)| [(early, late), (late, early)]);
        let moved = moves.filter_map(move |(from, to)| move_layer(&cuts, from, to));
        let changed = [alike, vec![index]].into_iter().dedup().collect_vec();
        moved.cartesian_product(changed).filter_map(move |(cuts, changed)| {
            let mut draft = best.draft.clone();
            for &index in &changed {
                let stages = draft.layout.replicas[index].stages.iter_mut();
                stages.zip(cuts.windows(2)).for_each(|(stage, cut)| stage.layers = cut[0]..cut[1]);
            }
            builder.with_savings(draft, changed)
        })
    })
}

/// Yields the layouts in which a stage of the slowest replica leaves room for more microbatches or
/// for fewer, and so may take other savings.
fn with_other_windows<'a>(
    builder: &'a CandidateBuilder,
    best: &'a Finalist,
) -> impl Iterator<Item = Draft> {
    let index = slowest_first(best)[0];
    let windows =
        best.draft.windows.iter().flat_map(move |windows| windows[index].iter().enumerate());
    let changes =
        windows.flat_map(|(stage, &own)| [own - 1, own + 1, 2 * own].map(|new| (stage, new)));
    changes.filter(|&(_, window)| window > 0).filter_map(move |(stage, window)| {
        let mut draft = best.draft.clone();
        draft.windows.as_mut()?[index][stage] = window;
        builder.with_savings(draft, [index])
    })
}

/// Yields the same grouping with the next smaller and the next larger microbatch.
fn with_other_sizes(builder: &CandidateBuilder, draft: &Draft) -> impl Iterator<Item = Draft> {
    let groups = draft.layout.groups();
    let options = draft.options;
    let sizes = builder.sizes(&groups);
    let smaller = sizes.iter().copied().rfind(|&size| size < options.micro_batch_size);
    let larger = sizes.iter().copied().find(|&size| size > options.micro_batch_size);
    let candidates = smaller.into_iter().chain(larger).filter_map(move |micro_batch_size| {
        builder.candidate(&groups, LayoutOptions { micro_batch_size, ..options })
    });
    candidates
        .filter(|candidate| candidate.missing_bytes == 0.0)
        .map(|candidate| candidate.into_draft())
}
