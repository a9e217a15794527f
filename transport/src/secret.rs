//! What the members of a job share, and nobody else knows.

use std::fmt;
use std::num::NonZeroU32;

use ring::rand::{self, SystemRandom};
use ring::{hmac, pbkdf2};

/// Anyone who can reach a node can test guesses against its certificate offline, so each guess is
/// made slow. Changing this or the salt would lock older releases out without telling them why.
const STRETCHING_ROUNDS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();
const SALT: &[u8] = b"motley job secret";

/// The key from which a job's certificates are made. Whoever has it is a full member.
#[derive(Clone)]
pub struct Secret(pub(crate) [u8; 32]);

impl Secret {
    /// Makes a random secret.
    pub fn generate() -> Self {
        Self(random())
    }

    /// Derives a secret from a phrase, with the same result on every host. This takes about a tenth of
    /// a second.
    pub fn from_phrase(phrase: &str) -> Self {
        let mut key = [0; 32];
        let phrase = phrase.as_bytes();
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, STRETCHING_ROUNDS, SALT, phrase, &mut key);
        Self(key)
    }

    /// Derives a key that tells nothing of the secret, or of the key for another purpose.
    pub(crate) fn key_for(&self, purpose: &str) -> [u8; 32] {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), purpose.as_bytes());
        tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

pub(crate) fn random<T: rand::RandomlyConstructable>() -> T {
    rand::generate(&SystemRandom::new()).expect("the system has random numbers").expose()
}
