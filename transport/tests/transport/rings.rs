//! Collectives, with different data on every rank.

use bytes::Bytes;
use futures_util::future::try_join_all;
use half::{bf16, f16};
use motley_transport::{Dtype, Error, Reduced, bench};

use crate::{MIB, MeshKind, pattern, tag};

on_every_kind_of_mesh!(
    shards_are_summed_in_ring_order_with_a_rounding_at_each_hop,
    owners_can_leave_out_their_addend,
    long_and_unequal_shards_pipeline,
    all_gather_takes_any_lengths,
    all_reduce_gives_every_member_the_same_bits,
    a_long_all_reduce_sums_every_slice_in_place,
    one_bad_value_raises_every_members_flag,
    a_bad_value_is_flagged_even_where_nothing_is_added,
    rings_and_buckets_share_links_and_tags,
    members_that_disagree_get_an_error_that_names_the_difference,
    invalid_input_fails_the_other_members_too_in_the_same_words,
);

const DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::F16, Dtype::Bf16];

/// The bytes of `values`, at an odd address.
pub fn encode(dtype: Dtype, values: impl IntoIterator<Item = f32>) -> Bytes {
    let mut bytes = vec![0];
    for value in values {
        match dtype {
            Dtype::F32 => bytes.extend(value.to_le_bytes()),
            Dtype::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
            _ => bytes.extend(bf16::from_f32(value).to_le_bytes()),
        }
    }
    Bytes::from(bytes).slice(1..)
}

pub fn decode(dtype: Dtype, bytes: &[u8]) -> Vec<f32> {
    let value = |bytes: &[u8]| match dtype {
        Dtype::F32 => bytemuck::pod_read_unaligned(bytes),
        Dtype::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
        _ => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
    };
    bytes.chunks(dtype.bytes()).map(value).collect()
}

/// Values whose sum depends on the order of its roundings.
fn addend(dtype: Dtype, rank: usize, shard: usize, count: usize) -> Bytes {
    encode(dtype, (0..count).map(|i| ((i * 31 + shard * 7 + rank * 101) as f32).sin() * 100.0))
}

fn reduced(sum: Bytes, overflow: bool) -> Reduced {
    let mut reduced = Reduced::default();
    reduced.sum = sum;
    reduced.overflow = overflow;
    reduced
}

/// The plain reference: adds the addends in turn, narrowing after each.
fn sum_in_order(dtype: Dtype, addends: impl Iterator<Item = Bytes>) -> Reduced {
    let add = |sum: Bytes, addend: Bytes| {
        let pairs = decode(dtype, &sum).into_iter().zip(decode(dtype, &addend));
        encode(dtype, pairs.map(|(sum, addend)| sum + addend))
    };
    reduced(addends.reduce(add).unwrap_or_default(), false)
}

async fn check_reduce_scatter(kind: MeshKind, owners_add: bool) {
    let counts = [7, 0, 1, 2500, 6];
    for (ranks, dtype) in (1..=5).flat_map(|ranks| DTYPES.map(|dtype| (ranks, dtype))) {
        let results = kind.on_ring(ranks, |rank, ring| async move {
            let mut shards: Vec<_> =
                (0..ranks).map(|i| addend(dtype, rank, i, counts[i])).collect();
            if owners_add {
                return ring.reduce_scatter(tag(0), dtype, shards).await;
            }
            shards[rank] = Bytes::new();
            ring.reduce_scatter_others(tag(0), dtype, shards).await
        });
        for (owner, result) in results.await.into_iter().enumerate() {
            let order = (1..ranks + usize::from(owners_add)).map(|hop| (owner + hop) % ranks);
            let addends = order.map(|rank| addend(dtype, rank, owner, counts[owner]));
            assert_eq!(result, Ok(sum_in_order(dtype, addends)), "{owner} of {ranks} in {dtype}");
        }
    }
}

async fn shards_are_summed_in_ring_order_with_a_rounding_at_each_hop(kind: MeshKind) {
    check_reduce_scatter(kind, true).await;
}

async fn owners_can_leave_out_their_addend(kind: MeshKind) {
    check_reduce_scatter(kind, false).await;
}

async fn long_and_unequal_shards_pipeline(kind: MeshKind) {
    const COUNTS: [usize; 4] = [9 * MIB / 4 + 1, 0, MIB / 4, 5 * MIB / 4 - 1];
    fn ramp(slope: usize, shard: usize) -> Bytes {
        let period = encode(Dtype::F32, (0..251).map(|i| ((i + shard) * slope) as f32));
        Bytes::from(period.repeat(COUNTS[shard].div_ceil(251))).slice(..4 * COUNTS[shard])
    }
    let results = kind.on_ring(4, async |rank, ring| {
        let shards = (0..4).map(|shard| ramp(1 << rank, shard)).collect();
        let mine = ring.reduce_scatter(tag(0), Dtype::F32, shards).await.unwrap();
        ring.all_gather(tag(0), mine.sum).await.unwrap()
    });
    let expected: Vec<_> = (0..4).map(|shard| ramp(15, shard)).collect();
    assert!(results.await.iter().all(|gathered| *gathered == expected));
}

async fn all_gather_takes_any_lengths(kind: MeshKind) {
    const LENGTHS: [usize; 5] = [3, 0, 21 * MIB + 1, 13 * MIB, 0];
    for ranks in [1, 2, 5] {
        let results = kind.on_ring(ranks, async |rank, ring| {
            ring.all_gather(tag(0), pattern(rank, LENGTHS[rank])).await.unwrap()
        });
        let expected: Vec<_> = (0..ranks).map(|rank| pattern(rank, LENGTHS[rank])).collect();
        assert!(results.await.iter().all(|gathered| *gathered == expected));
    }
}

async fn all_reduce_gives_every_member_the_same_bits(kind: MeshKind) {
    for (ranks, count) in [(1, 5), (2, 0), (4, 1), (4, 6), (4, 7), (3, 3001)] {
        for dtype in DTYPES {
            let values = move |rank| addend(dtype, rank, 0, count);
            let results = kind.on_ring(ranks, |rank, ring| async move {
                ring.all_reduce(tag(0), dtype, values(rank)).await.unwrap()
            });
            let shard_bytes = count.div_ceil(ranks) * dtype.bytes();
            let shard = |owner: usize| {
                let order = (1..=ranks).map(|hop| values((owner + hop) % ranks));
                let sum = sum_in_order(dtype, order).sum;
                sum.into_iter().skip(owner * shard_bytes).take(shard_bytes)
            };
            let expected = reduced((0..ranks).flat_map(shard).collect(), false);
            assert_eq!(results.await, vec![expected; ranks]);
        }
    }
}

/// Its shards are long enough to be sent from the tensor itself, and every member leaves at once.
async fn a_long_all_reduce_sums_every_slice_in_place(kind: MeshKind) {
    for (ranks, count) in [(2, 3 * MIB + 1), (3, 2 * MIB)] {
        let ramp = move |slope| encode(Dtype::F32, (0..count).map(|at| (at % 251 * slope) as f32));
        let results = kind.on_ring(ranks, |rank, ring| async move {
            let values = ramp(rank + 1);
            let address = values.as_ptr().addr();
            let result = ring.all_reduce(tag(0), Dtype::F32, values).await.unwrap();
            assert_eq!(result.sum.as_ptr().addr(), address);
            result
        });
        let expected = reduced(ramp(ranks * (ranks + 1) / 2), false);
        assert!(results.await.iter().all(|result| *result == expected));
    }
}

async fn one_bad_value_raises_every_members_flag(kind: MeshKind) {
    for (dtype, bad) in DTYPES.into_iter().zip([f32::NAN, f32::INFINITY, f32::NEG_INFINITY]) {
        for culprit in 0..3 {
            let results = kind.on_ring(3, |rank, ring| async move {
                let values = [if rank == culprit { bad } else { 0.0 }, rank as f32, 1.0];
                ring.all_reduce(tag(0), dtype, encode(dtype, values)).await.unwrap()
            });
            let results = results.await;
            assert!(results.iter().all(|result| result.overflow && *result == results[0]));
            let sum = decode(dtype, &results[0].sum);
            assert!(sum[0].is_finite() && sum[1..] == [3.0, 3.0], "{sum:?}");
        }
    }
}

async fn a_bad_value_is_flagged_even_where_nothing_is_added(kind: MeshKind) {
    let infinity = || encode(Dtype::F16, [f32::INFINITY]);
    let clamped = reduced(encode(Dtype::F16, [65504.0]), true);
    let alone = kind.on_ring(1, |_, ring| async move {
        ring.reduce_scatter(tag(0), Dtype::F16, vec![infinity()]).await.unwrap()
    });
    assert_eq!(alone.await[0], clamped);
    let pair = kind.on_ring(2, |_, ring| async move {
        let shards = vec![infinity(), Bytes::new()];
        ring.reduce_scatter_others(tag(0), Dtype::F16, shards).await.unwrap()
    });
    assert_eq!(pair.await, [clamped, reduced(Bytes::new(), false)]);
}

async fn rings_and_buckets_share_links_and_tags(kind: MeshKind) {
    let meshes = kind.meshes(3).await;
    meshes[0].link(1).send(tag(0), pattern(0, 9)).await.unwrap();
    let mut collectives = Vec::new();
    for mesh in &meshes {
        let rings: [&[usize]; 3] = [&[0, 1], &[0, 1, 2], &[2, 1, 0]];
        for members in rings.into_iter().filter(|members| members.contains(&mesh.rank())) {
            // Each rank starts the buckets in a different order.
            for bucket in (0..20).map(|i| (i + 7 * mesh.rank()) % 20) {
                let data = move |rank| pattern(rank + 3 * bucket, 100 * members.len() + members[0]);
                let ring = mesh.ring(members);
                let mine = data(mesh.rank());
                collectives.push(tokio::spawn(async move {
                    let gathered = ring.all_gather(tag(bucket), mine).await.unwrap();
                    assert!(gathered.into_iter().eq(members.iter().copied().map(data)));
                }));
            }
        }
    }
    try_join_all(collectives).await.unwrap();
    assert_eq!(meshes[1].link(0).recv(tag(0)).await, Ok(pattern(0, 9)));
}

async fn members_that_disagree_get_an_error_that_names_the_difference(kind: MeshKind) {
    let zeros = |bytes| Bytes::from(vec![0; bytes]);
    for (dtype, bytes, clue) in
        [(Dtype::Bf16, 16, "in bf16"), (Dtype::F16, 14, "for shard 3"), (Dtype::F16, 0, "shard 0")]
    {
        let results = kind.on_ring(4, |rank, ring| async move {
            let (dtype, bytes) = if rank == 2 { (dtype, bytes) } else { (Dtype::F16, 16) };
            ring.all_reduce(tag(0), dtype, zeros(bytes)).await.unwrap_err().to_string()
        });
        let errors = results.await;
        assert!(errors.iter().all(|error| error.contains(clue)), "{errors:?}");
    }

    // The owner cannot see this disagreement about its shard, but must not be given a sum.
    let results = kind.on_ring(3, |rank, ring| async move {
        let shards = vec![zeros(4 * rank), zeros(4), zeros(4)];
        ring.reduce_scatter_others(tag(0), Dtype::F32, shards).await
    });
    let error = results.await.remove(0).unwrap_err().to_string();
    assert!(error.contains("rank 1 has 4 bytes for shard 0 where this rank has 8"), "{error}");

    let results = kind.on_ring(2, |rank, ring| async move {
        match rank {
            0 => ring.all_gather(tag(0), zeros(8)).await.unwrap_err(),
            _ => ring.all_reduce(tag(0), Dtype::F32, zeros(8)).await.unwrap_err(),
        }
    });
    assert!(results.await.iter().all(|error| error.to_string().contains("all_gather")));
}

async fn invalid_input_fails_the_other_members_too_in_the_same_words(kind: MeshKind) {
    for (lengths, clue) in [(&[4][..], "1 shards for a ring of 2"), (&[4, 3], "shard 1 has 3")] {
        let results = kind.on_ring(2, |rank, ring| async move {
            let lengths = if rank == 0 { lengths } else { &[4, 4] };
            let shards = lengths.iter().map(|&length| vec![0; length].into()).collect();
            ring.reduce_scatter(tag(0), Dtype::F32, shards).await.unwrap_err()
        });
        let errors = results.await;
        assert!(matches!(errors[..], [Error::InvalidInput(_), Error::Closed { rank: 0, .. }]));
        assert!(errors.iter().all(|error| error.to_string().contains(clue)), "{errors:?}");
    }
}

#[tokio::test]
async fn all_reduce_reuses_a_buffer_that_was_given_up_and_spares_a_shared_one() {
    let results = MeshKind::Memory.on_ring(2, async |rank, ring| {
        let values = encode(Dtype::F32, [rank as f32 + 1.0; 8]);
        let address = values.as_ptr().addr();
        let kept = (rank == 0).then(|| values.clone());
        let sum = ring.all_reduce(tag(0), Dtype::F32, values).await.unwrap().sum;
        assert_eq!(decode(Dtype::F32, &sum), [3.0; 8]);
        assert!(kept.is_none_or(|kept| decode(Dtype::F32, &kept) == [1.0; 8]));
        sum.as_ptr().addr() == address
    });
    assert_eq!(results.await, [false, true]);
}

#[test]
fn the_benchmark_reports_bus_bandwidth_and_refuses_nonsense() {
    let figures = bench::all_reduce(4, 4000, &Default::default()).unwrap();
    assert_eq!((figures.ranks, figures.bytes), (4, 4000));
    assert!((figures.bus_gb_per_second * figures.seconds * 1e9 - 6000.0).abs() < 1e-6);
    assert!(figures.bare_gb_per_second > 0.0 && figures.bare_gb_per_second.is_finite());
    for (ranks, bytes) in [(1, 4000), (2, 0), (2, 4001)] {
        assert!(matches!(
            bench::all_reduce(ranks, bytes, &Default::default()),
            Err(Error::InvalidInput(_))
        ));
    }
}
