//! A schedule of one's own, with a single stage on each device.
//!
//! A schedule is only a list of actions for each device. Any valid one gives the result of one
//! device, up to rounding.

use motley::{Action, Data, Model, Precision, Result, Schedule, Settings, Trainer, Work};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/quickstart");
const MICROBATCHES: usize = 4;

/// All forward passes, then the input gradients that other stages wait for, and last the weights'.
fn weights_last(stages: usize) -> Result<Schedule> {
    let row = |stage| {
        let all = move |work| (0..MICROBATCHES).map(move |at| Action::new(stage, work, at));
        [Work::Forward, Work::Input, Work::Weight].into_iter().flat_map(all).collect()
    };
    Schedule::new((0..stages).map(row).collect())
}

/// The loss after five steps.
fn train(schedule: Schedule) -> Result<f64> {
    print!("{}", schedule.to_csv());
    let mut settings = Settings::default();
    settings.devices = vec![0; schedule.devices()];
    settings.dp = Some(1);
    settings.batch_size = 2 * MICROBATCHES;
    settings.micro_batch_size = Some(2);
    settings.steps = Some(5);
    settings.precision = Precision::F32;
    settings.schedule = schedule.into();
    let model = Model::open(format!("{FOLDER}/model"))?;
    let data = Data::open(&[format!("{FOLDER}/train.txt")], &model, &settings)?;
    let mut trainer = Trainer::new(model, &settings)?;
    trainer.train(data.batches(), |_| Ok(()))?;
    trainer.evaluate(data.examples().take(16)).inspect(|loss| println!("loss {loss:.6}\n"))
}

fn main() -> Result<()> {
    let alone = train(weights_last(1)?)?;
    let pipelined = train(weights_last(3)?)?;
    assert!((pipelined / alone - 1.0).abs() < 1e-5, "the schedule changed the result");
    Ok(())
}
