//! Trains a stock model on a text file, on whatever devices are present.

use motley::{Data, Model, Result, Settings, Trainer};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/quickstart");

fn main() -> Result<()> {
    // A driver that crashes while it compiles a shader then costs only that shader.
    motley::isolate_shader_compiler();
    let mut settings = Settings::default();
    settings.steps = Some(40);
    settings.lr = Some(6e-3);
    // A hub id works too. This folder has no weights, so they start random.
    let model = Model::open(format!("{FOLDER}/model"))?;
    let data = Data::open(&[format!("{FOLDER}/train.txt")], &model, &settings)?;
    let held_out = Data::open(&[format!("{FOLDER}/held-out.txt")], &model, &settings)?;

    let mut trainer = Trainer::new(model, &settings)?;
    let before = trainer.evaluate(held_out.examples())?;
    trainer.train(data.batches(), |_| Ok(()))?;
    let after = trainer.evaluate(held_out.examples())?;
    println!("held-out loss {before:.2} before, {after:.2} after");
    assert!(after < 0.6 * before, "the model did not learn");
    Ok(())
}
