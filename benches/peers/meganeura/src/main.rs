//! Adam steps in meganeura, on its own graph of a Llama.

#[path = "../../job.rs"]
mod job;

use job::{Job, scramble};
use meganeura::SessionConfig;
use meganeura::models::smollm2::{SmolLM2Config, build_training_graph};

/// Uniform up to this has a deviation of 0.02, as in Motley.
const LARGEST_WEIGHT: f32 = 0.035;

fn first_values(name: &str, count: usize, seed: usize) -> Vec<f32> {
    if name.contains("norm") {
        return vec![1.0; count];
    }
    let signed = |at| scramble(seed + at) as i32 as f32 / i32::MAX as f32;
    (0..count).map(|at| LARGEST_WEIGHT * signed(at)).collect()
}

fn main() {
    let job = Job::from_arguments();
    let llama = SmolLM2Config {
        vocab_size: job.vocabulary,
        hidden_size: job.width,
        intermediate_size: job.inner,
        num_hidden_layers: job.layers,
        num_attention_heads: job.heads as _,
        num_key_value_heads: job.heads as _,
        tie_word_embeddings: false,
        rope_theta: 1e4,
        rms_norm_eps: 1e-5,
    };
    let graph = build_training_graph(&llama, job.tokens);
    let mut session = meganeura::build(&graph, SessionConfig::from_env()).0;

    let mut numbers = 0;
    for name in session.param_names().into_iter().map(String::from).collect::<Vec<_>>() {
        let count = session.param_size(&name).expect("it lists its own parameters");
        session.set_parameter(&name, &first_values(&name, count, numbers));
        numbers += count;
    }
    // Its loss takes a distribution for each token.
    let ids = job.ids();
    let distribution =
        |&target: &u32| (0..job.vocabulary as u32).map(move |id| f32::from(id == target));
    session.set_input("labels", &ids[1..].iter().flat_map(distribution).collect::<Vec<_>>());
    session.set_input_u32("token_ids", &ids[..job.tokens]);
    session.set_adam(6e-4, 0.9, 0.95, 1e-8);

    job.time(|| {
        session.step();
        session.wait();
    });
    eprintln!("last loss {}", session.read_loss());
}
