//! How the division of a mean is split around its sum.

/// Two factors whose product is the number of replicas.
///
/// In f16, summing first overflows large gradients and dividing first flushes tiny ones to zero.
/// Dividing by about the square root on each side of the sum halves the range lost at both ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Divisors {
    /// Divides each replica's addend before it is narrowed and summed.
    pub pre: f32,
    /// Divides the sum.
    pub post: f32,
}

impl Divisors {
    /// The default split. `pre` is a power of two, so dividing by it rounds nothing.
    ///
    /// # Panics
    /// If there are no replicas.
    pub fn for_replicas(replicas: usize) -> Self {
        let mut pre = 1;
        while replicas.is_multiple_of(pre) && replicas / pre > pre {
            pre *= 2;
        }
        Self::with_pre(replicas, pre as f32)
    }

    /// The split with a chosen `pre`: 1 divides only after the sum, `replicas` only before it.
    ///
    /// # Panics
    /// If there are no replicas, or `pre` is not positive and finite.
    pub fn with_pre(replicas: usize, pre: f32) -> Self {
        assert!(replicas > 0, "a mean needs at least one replica");
        assert!(pre > 0.0 && pre.is_finite(), "a divisor must be positive and finite, not {pre}");
        Self { pre, post: replicas as f32 / pre }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_split_is_near_the_square_root() {
        for (replicas, pre, post) in [
            (1, 1.0, 1.0),
            (2, 2.0, 1.0),
            (3, 2.0, 1.5),
            (6, 4.0, 1.5),
            (8, 4.0, 2.0),
            (64, 8.0, 8.0),
            (1024, 32.0, 32.0),
        ] {
            assert_eq!(Divisors::for_replicas(replicas), Divisors { pre, post });
        }
    }
}
