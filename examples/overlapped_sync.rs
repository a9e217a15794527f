//! Two replicas reduce their gradients over QUIC, during the backward pass or after it.
//!
//! With overlap, a layer's gradients set out as soon as they are final. That changes when they
//! travel, and not one bit of the result. It gains most on slow links: see `motley bench overlap`.

use motley::{Data, GradSync, Model, Precision, Result, Settings, Trainer, Transport};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/quickstart");

fn train(grad_sync: GradSync) -> Result<String> {
    let mut settings = Settings::default();
    settings.devices = vec![0, 0];
    settings.dp = Some(2);
    settings.transport = Transport::Quic;
    settings.steps = Some(10);
    settings.micro_batch_size = Some(2);
    settings.precision = Precision::F32;
    settings.grad_sync = grad_sync;
    let model = Model::open(format!("{FOLDER}/model"))?;
    let data = Data::open(&[format!("{FOLDER}/train.txt")], &model, &settings)?;
    let mut trainer = Trainer::new(model, &settings)?;
    let mut fastest = f64::INFINITY;
    trainer.train(data.batches(), |record| {
        fastest = fastest.min(record.seconds);
        Ok(())
    })?;
    let weights = trainer.weight_hash()?;
    println!("{grad_sync:?}: {:.0} ms a step, weights {weights:.16}", 1e3 * fastest);
    Ok(weights)
}

fn main() -> Result<()> {
    assert_eq!(train(GradSync::After)?, train(GradSync::Overlap)?);
    Ok(())
}
