//! Shares of the batch that change between steps, while the workers keep their layers.

use super::*;

#[test]
fn gradients_after_a_change_of_shares_are_those_of_one_device() {
    let Fixture { model, rows, .. } = Fixture::open("tied");
    let settings = settings();
    let mut alone = start(&model, &settings, Kind::OneFOneB, 1, &[8]);
    let mut shared = start(&model, &settings, Kind::OneFOneB, 2, &[4, 4]);
    let changes = [
        (Kind::OneFOneB, [4, 4]),
        (Kind::ZbH1, [7, 1]),
        (Kind::GPipe, [0, 8]),
        (Kind::OneFOneB, [3, 5]),
    ];
    for (first, (kind, shares)) in changes.into_iter().enumerate() {
        let schedule = schedule(kind, 2, shares[0].max(shares[1]));
        shared.set_shares(layout(&model, &settings, &schedule, &shares).plan).unwrap();
        let batch: Vec<_> = rows.iter().cycle().skip(first).take(8).cloned().collect();
        let (record, gradients) = step_with_gradients(&mut shared, &model, &batch);
        assert_eq!(Vec::from_iter(record.microbatch_tokens.iter().map(Vec::len)), shares);
        assert_close(&gradients, &step_with_gradients(&mut alone, &model, &batch).1, 1e-4);
    }
    shared.weight_hash().unwrap();
}
