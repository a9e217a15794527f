//! Finding out which shaders some work needs, without doing it.

use std::sync::Arc;

use super::launch::Signature;
use super::{Gpu, Launch, Shader, Stream};
use crate::error::{Error, Result};

/// What tells one compiled shader from another.
#[derive(PartialEq, Eq, Hash)]
pub struct ShaderKey(Signature);

impl Stream {
    /// A stream that only keeps its launches. Its tensors have shapes but no memory, and every wait
    /// on it fails at once.
    pub fn dry(gpu: &Arc<Gpu>) -> Self {
        let mut stream = Self::on_trial(gpu);
        stream.fail(Error::other("a dry run has no results"));
        stream.dry_launches = Some(Vec::new());
        stream
    }

    /// The launches of a dry stream since the last call.
    pub fn take_launches(&mut self) -> Vec<Launch> {
        std::mem::take(self.dry_launches.as_mut().expect("a dry stream"))
    }
}

impl Launch {
    pub fn shader(&self) -> Shader {
        self.signature.shader
    }

    pub fn shader_key(&self) -> ShaderKey {
        ShaderKey(self.signature.clone())
    }

    pub fn has_constant(&self, name: &str) -> bool {
        self.signature.has_constant(name)
    }

    /// The shader and its pass, for people.
    pub fn label(&self) -> String {
        self.signature.label()
    }
}

impl Gpu {
    /// Has the driver compile the shader of `launch`, and runs nothing.
    pub fn compile_only(&self, launch: &Launch) -> Result<()> {
        self.pipeline(&launch.signature).map(drop)
    }
}
