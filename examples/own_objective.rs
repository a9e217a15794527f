//! Preference tuning with an objective of your own: SimPO, which needs no reference.

use motley::{Completion, Example, Model, Objective, PairLoss, Result, Settings, Trainer};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/quickstart");

/// A completion's reward is `beta` times its mean log-probability, and the chosen one should lead
/// by `gamma`.
struct Simpo {
    beta: f64,
    gamma: f64,
}

impl Objective for Simpo {
    fn name(&self) -> &str {
        "simpo"
    }

    fn needs_reference(&self) -> bool {
        false
    }

    fn loss(&self, chosen: Completion, rejected: Completion) -> PairLoss {
        let scales = [chosen, rejected].map(|side| self.beta / side.tokens.max(1) as f64);
        let rewards = [scales[0] * chosen.log_probability, scales[1] * rejected.log_probability];
        let lead = rewards[0] - rewards[1] - self.gamma;
        let chance_of_losing = 1.0 / (1.0 + lead.exp());
        PairLoss {
            loss: (-lead).exp().ln_1p(),
            slopes: [-chance_of_losing * scales[0], chance_of_losing * scales[1]],
            rewards,
        }
    }
}

/// Prefers an answer in lower case. The model reads bytes.
fn pair(word: &str) -> Example {
    let ids = |text: &str| text.bytes().map(u32::from).collect::<Vec<_>>();
    Example::pair(&ids("Name a tree: "), &ids(word), &ids(&word.to_uppercase()))
}

fn main() -> Result<()> {
    motley::isolate_shader_compiler();
    let mut settings = Settings::default();
    settings.steps = Some(10);
    settings.lr = Some(3e-3);
    let model = Model::open(format!("{FOLDER}/model"))?;
    let mut trainer =
        Trainer::new(model.with_objective(Simpo { beta: 2.0, gamma: 1.0 }), &settings)?;

    // An objective with a reference would call `trainer.compute_references` here.
    let batch = ["oak", "elm", "ash", "birch", "pine", "willow"].map(pair);
    trainer.train(std::iter::repeat(Ok(batch.to_vec())), |_| Ok(()))?;

    let held_out = ["beech", "maple", "alder"].map(|word| Ok(pair(word)));
    let (loss, rewards) = trainer.evaluate_with_rewards(held_out)?;
    let rewards = rewards.expect("pairs have rewards");
    println!("held-out loss {loss:.2}, {rewards}");
    assert!(rewards.margin > 1.0 && rewards.accuracy == 1.0, "the model did not learn");
    Ok(())
}
