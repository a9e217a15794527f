//! Activations and their gradients in f16 between stages.

use super::probe::{batch, plant_infinity};
use super::*;
use crate::config::CutDtype;

fn narrow(base: Settings) -> Settings {
    Settings { cut_dtype: CutDtype::F16, ..base }
}

#[test]
fn f16_cuts_round_the_gradients_a_little_and_keep_replicas_equal() {
    let fixture = Fixture::open("tied");
    let gradients = [settings(), narrow(settings())].map(|settings| {
        let trainer = &mut start(&fixture.model, &settings, Kind::ZbH1, 2, &[5, 3]);
        let gradients = step_with_gradients(trainer, &fixture.model, &fixture.rows[..8]).1;
        trainer.weight_hash().unwrap();
        gradients
    });
    let (name, error) = largest_error(&gradients[1], &gradients[0]);
    assert!((1e-6..2e-3).contains(&error), "{name} is off by {error:.2e}");
}

#[test]
fn an_infinite_gradient_that_crosses_an_f16_cut_skips_the_step() {
    // The only parameter lies before the cut, so nothing behind it can notice.
    let mut model = Model::new(1, 4);
    let table = model.matrix("table", 1, 4);
    model.input_layer("in", &[table], move |tape| tape.embed(table, None));
    model.output_layer("out", &[], |tape, x| {
        match tape.place().step.0 {
            2 => plant_infinity(tape, &x),
            _ => tape.add_loss(&x, 1.0),
        }
        Ok(())
    });
    let trainer = &mut start(&model, &narrow(f16(64.0)), Kind::ZbH1, 2, &[2]);
    let records = [(); 3].map(|()| trainer.step(&batch(2)).unwrap());
    let seen = records.map(|record| (record.skipped, record.loss_scale));
    assert_eq!(seen, [(false, 64.0), (true, 64.0), (false, 32.0)]);
}
