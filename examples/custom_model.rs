//! A model of one's own, with a branch that comes and goes and a loss of its own, on two replicas
//! of two stages. Nothing in it knows about devices.

use motley::{Example, Function, Heads, Model, Precision, Result, Settings, Trainer};

const VOCABULARY: usize = 16;
const WIDTH: usize = 32;

const SQUARE: Function = Function::new(
    "fn value(x: vec4<f32>) -> vec4<f32> { return x * x; }
     fn slope(x: vec4<f32>) -> vec4<f32> { return 2.0 * x; }",
);

fn model() -> Model {
    let mut model = Model::new(VOCABULARY, WIDTH);
    let table = model.matrix("table", VOCABULARY, WIDTH);
    model.input_layer("embedding", &[table], move |tape| tape.embed(table, None));

    let heads = Heads::new(4, 2, 12);
    let q = heads.query_axis();
    let k = heads.key_axis();
    let qkv = model.stack(&[("q", q), ("k", k), ("v", k)], WIDTH);
    let out = model.matrix("out", WIDTH, q);
    model.layer("attention", &[qkv, out], move |tape, x| {
        let mixed = tape.linear(&x, qkv)?;
        let mixed = tape.attention(&mixed, heads, None)?;
        tape.linear_onto(&mixed, out, &x)
    });

    for name in ["first", "second"] {
        let norm = model.gain(&format!("{name}.norm"), WIDTH);
        let up = model.matrix(&format!("{name}.up"), 2 * WIDTH, WIDTH);
        let down = model.matrix(&format!("{name}.down"), WIDTH, 2 * WIDTH);
        let detour = model.matrix(&format!("{name}.detour"), WIDTH, WIDTH);
        model.layer(name, &[norm, up, down, detour], move |tape, x| {
            let normed = tape.rms_norm(&x, norm, 1e-5)?;
            let hidden = tape.linear(&normed, up)?;
            let hidden = tape.map(&hidden, SQUARE);
            let x = tape.linear_onto(&hidden, down, &x)?;
            // The replicas take turns, and on every third step neither goes this way.
            let place = tape.place();
            match place.step.0 % 3 == place.replica.0 as u64 {
                true => tape.linear_onto(&normed, detour, &x),
                false => Ok(x),
            }
        });
    }

    let head = model.matrix("head", VOCABULARY, WIDTH);
    model.output_layer("head", &[head], move |tape, x| {
        // Cross-entropy, and a price on large activations.
        let squares = tape.map(&x, SQUARE);
        tape.add_loss(&squares, 1e-3);
        tape.cross_entropy(&x, head)
    });
    model
}

/// Each token is followed by the one five further on.
fn example(start: usize) -> Example {
    let ids: Vec<_> = (0..6 + start % 7).map(|at| ((start + 5 * at) % VOCABULARY) as u32).collect();
    Example::new(&ids)
}

fn main() -> Result<()> {
    let mut settings = Settings::default();
    settings.devices = vec![0; 4];
    settings.pp = Some(2);
    settings.dp = Some(2);
    settings.steps = Some(30);
    settings.seq_len = Some(12);
    settings.lr = Some(0.02);
    settings.precision = Precision::F16;
    settings.initial_loss_scale = 1024.0;

    let mut trainer = Trainer::new(model(), &settings)?;
    trainer.set_gradient_hook(|gradients| {
        if gradients.step().0 <= 3 {
            let used = gradients.read("first.detour")?.is_some();
            println!("step {}: the detour has a gradient: {used}", gradients.step());
        }
        Ok(())
    });
    let examples = || (0..VOCABULARY).map(|start| Ok(example(start)));
    let before = trainer.evaluate(examples())?;
    for step in 0..30 {
        trainer.step(&(8 * step..8 * step + 8).map(example).collect::<Vec<_>>())?;
    }
    let after = trainer.evaluate(examples())?;
    println!("loss {before:.3} before, {after:.3} after; weights {:.16}", trainer.weight_hash()?);
    assert!(after < before / 4.0, "the model did not learn");
    Ok(())
}
