//! Loss scaling in a pipeline, with a scaler of one's own.
//!
//! The scale starts far too high. A gradient that overflows on either stage skips the step on both,
//! so no weight changes until the scale has fallen.

use motley::{Data, LossScaler, Model, Precision, Result, Settings, Trainer};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/quickstart");

/// Falls by a factor of 16 on an overflow, and never grows.
struct Falling(f32);

impl LossScaler for Falling {
    fn scale(&self) -> f32 {
        self.0
    }

    fn update(&mut self, overflow: bool) {
        if overflow {
            self.0 /= 16.0;
        }
    }
}

fn main() -> Result<()> {
    let mut settings = Settings::default();
    settings.devices = vec![0, 0];
    settings.pp = Some(2);
    settings.steps = Some(8);
    settings.precision = Precision::F16;
    let model = Model::open(format!("{FOLDER}/model"))?;
    let data = Data::open(&[format!("{FOLDER}/train.txt")], &model, &settings)?;
    let mut trainer = Trainer::new(model, &settings)?;
    trainer.set_scaler(Falling(2f32.powi(32)))?;

    let mut weights = trainer.weight_hash()?;
    let mut skips = 0;
    for batch in data.batches().take(8) {
        let record = trainer.step(&batch?)?;
        let before = std::mem::replace(&mut weights, trainer.weight_hash()?);
        let verdict = if record.skipped { "skipped" } else { "applied" };
        let step = record.step;
        let power = record.loss_scale.log2();
        println!("step {step}: scale 2^{power}, {verdict}, weights {weights:.8}");
        assert_eq!(weights == before, record.skipped);
        skips += usize::from(record.skipped);
    }
    assert!((1..8).contains(&skips), "the scale should have fallen into range");
    Ok(())
}
