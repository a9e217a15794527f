//! Means in f16, whose sums overflow and whose shares underflow.

use motley_transport::{Divisors, Dtype};

use self::predivide::{LARGE, Outcome, REPLICAS, TINY, average};
use crate::rings::{decode, encode};
use crate::{MeshKind, tag};

#[path = "../../examples/predivide.rs"]
#[expect(dead_code, reason = "the example's printing is not called from here")]
mod predivide;

on_every_kind_of_mesh!(four_ranks_average_30000_and_overflow_on_50000);

/// Undivided, both sums would overflow. The second still does, and that must be flagged.
async fn four_ranks_average_30000_and_overflow_on_50000(kind: MeshKind) {
    let Divisors { pre, post } = Divisors::for_replicas(4);
    for (gradient, mean) in [(30000.0, Some(30000.0)), (50000.0, None)] {
        let results = kind.on_ring(4, |_, ring| async move {
            let addend = encode(Dtype::F16, [gradient / pre; 5]);
            ring.all_reduce(tag(0), Dtype::F16, addend).await.unwrap()
        });
        for reduced in results.await {
            assert_eq!(reduced.overflow, mean.is_none());
            let sum = mean.map_or(65504.0, |mean| mean * post);
            assert_eq!(decode(Dtype::F16, &reduced.sum), [sum; 5]);
        }
    }
}

async fn assert_accurate(size: f32, divisors: Divisors) {
    let outcome = average(size, divisors).await.unwrap();
    assert!(matches!(outcome, Outcome::Mean { error } if error < 0.02), "{size}: {outcome:?}");
}

#[tokio::test]
async fn dividing_afterwards_overflows_large_gradients() {
    let afterwards = Divisors::with_pre(REPLICAS, 1.0);
    assert_eq!(average(LARGE, afterwards).await, Ok(Outcome::Overflow));
    assert_accurate(TINY, afterwards).await;
}

#[tokio::test]
async fn dividing_first_underflows_tiny_gradients() {
    let first = Divisors::with_pre(REPLICAS, REPLICAS as f32);
    assert_eq!(average(TINY, first).await, Ok(Outcome::Underflow));
    assert_accurate(LARGE, first).await;
}

#[tokio::test]
async fn the_split_keeps_both() {
    assert_accurate(LARGE, Divisors::for_replicas(REPLICAS)).await;
    assert_accurate(TINY, Divisors::for_replicas(REPLICAS)).await;
}
