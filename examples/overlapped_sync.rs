//! Two replicas reduce their gradients over QUIC, during the backward pass or after it.
//!
//! With overlap, a layer's gradients set out as soon as they are final. That changes when they
//! travel, and not one bit of the result. It gains most on slow links: see `motley bench overlap`.

use motley::{Data, GradSync, Model, Precision, Result, Settings, Trainer, Transport};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/quickstart");

fn train(grad_sync: GradSync) -> Result<String> {
    let mut settings = Settings::default();
    (settings.devices, settings.dp, settings.transport) = (vec![0, 0], Some(2), Transport::Quic);
    (settings.steps, settings.micro_batch_size) = (Some(10), Some(2));
    (settings.precision, settings.grad_sync) = (Precision::F32, grad_sync);
    let model = Model::open(format!("{FOLDER}/model"))?;
    let data = Data::open(&[format!("{FOLDER}/train.txt")], &model, &settings)?;
    let (mut trainer, mut fastest) = (Trainer::new(model, &settings)?, f64::INFINITY);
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
