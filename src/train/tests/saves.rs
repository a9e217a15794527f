//! Checkpoints and results that leave the workers a range at a time.

use super::*;
use crate::checkpoint::{FragmentSource, Quantity, SavedFragment, Selection, TrainedState};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Lora, RANGE_LEN};
use crate::stop::StopToken;

/// Several rows of every fixture, and a fraction of most of their matrices.
const SMALL_RANGE_LEN: usize = 400;

/// The content of every file below `folder`.
fn files_in(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            let within = files_in(&entry.path()).into_iter();
            files.extend(within.map(|(file, bytes)| (name.join(file), bytes)));
        } else {
            files.insert(name, std::fs::read(entry.path()).unwrap());
        }
    }
    files
}

/// Counts the numbers that pass from the workers to a writer.
struct Counting<S> {
    source: S,
    requested: usize,
    received: usize,
    /// The most that were requested and not received, at any time.
    most_under_way: usize,
    /// The write fails for want of room, once, when this many have been received.
    disk_fills_at: usize,
}

fn counting<S>(state: TrainedState<S>, disk_fills_at: usize) -> TrainedState<Counting<S>> {
    let TrainedState { source, has_moments, range_len } = state;
    let source = Counting { source, requested: 0, received: 0, most_under_way: 0, disk_fills_at };
    TrainedState { source, has_moments, range_len }
}

impl<S: FragmentSource> FragmentSource for Counting<S> {
    type Pending = S::Pending;

    fn request(&mut self, selection: Selection) -> Result<S::Pending> {
        self.requested += selection.ranges.iter().map(|range| range.len()).sum::<usize>();
        self.most_under_way = self.most_under_way.max(self.requested - self.received);
        self.source.request(selection)
    }

    fn receive(&mut self, pending: S::Pending) -> Result<Vec<SavedFragment>> {
        if self.received >= self.disk_fills_at {
            self.disk_fills_at = usize::MAX;
            return Err(Error::new(ErrorKind::DiskFull, "no room"));
        }
        let fragments = self.source.receive(pending)?;
        self.received += fragments.iter().map(|fragment| fragment.bytes.len() / 4).sum::<usize>();
        Ok(fragments)
    }
}

fn writer_in(run: &Path) -> Writer {
    std::fs::create_dir(run).unwrap();
    Writer::new(HeldFolder::take(run).unwrap().into(), Retention::newest(9))
}

/// Two replicas of two stages, after a step of AdamW.
fn trained(fixture: &Fixture) -> Trainer {
    let settings = Settings { optimizer: Optimizer::Adamw, ..settings() };
    let mut trainer = start(&fixture.model, &settings, Kind::ZbH1, 2, &[1, 1]);
    trainer.step(&fixture.rows[..2]).unwrap();
    trainer
}

#[test]
fn a_streamed_save_has_the_bytes_of_a_snapshot_and_holds_two_ranges() {
    for fixture in ["qwen2", "gpt2", "qwen3-lora"].map(Fixture::open) {
        let folder = tempfile::tempdir().unwrap();
        let [whole, streamed] = ["whole", "streamed"].map(|name| folder.path().join(name));
        let Fixture { model, .. } = &fixture;
        let trainer = &mut trained(&fixture);
        let counters = trainer.counters();

        let mut snapshot = trainer.snapshot().unwrap()().unwrap();
        writer_in(&whole).save(model, &mut snapshot, &counters, &Default::default()).unwrap();
        trainer.export(whole.join("result"), None).unwrap();

        trainer.save_limits.range_len = SMALL_RANGE_LEN;
        let state_len = trainer.state_bytes() as usize / 4;
        let mut state = counting(trainer.state(), usize::MAX);
        writer_in(&streamed).save(model, &mut state, &counters, &Default::default()).unwrap();
        let Counting { requested, received, most_under_way, .. } = state.source;
        assert!(most_under_way <= 2 * SMALL_RANGE_LEN, "{most_under_way}");
        assert_eq!(requested, received);
        // Nothing is fetched twice, not even to choose the result's type.
        assert!(received <= state_len && state_len > 8 * SMALL_RANGE_LEN);
        trainer.export(streamed.join("result"), None).unwrap();

        for part in [Store::NAME, "result"] {
            let files = files_in(&streamed.join(part));
            assert!(files.len() > 1 && files == files_in(&whole.join(part)), "{part}");
        }
    }
}

#[test]
fn a_streamed_save_that_fills_the_disk_leaves_nothing_or_makes_room_and_starts_again() {
    let fixture = Fixture::open("qwen2");
    let folder = tempfile::tempdir().unwrap();
    let run = folder.path().join("run");
    let writer = writer_in(&run);
    let trainer = &mut trained(&fixture);
    trainer.save_limits.range_len = SMALL_RANGE_LEN;
    let mut save = |disk_fills_at| {
        trainer.step(&fixture.rows[..2]).unwrap();
        let counters = trainer.counters();
        let mut state = counting(trainer.state(), disk_fills_at);
        let saved = writer.save(&fixture.model, &mut state, &counters, &Default::default());
        let left = std::fs::read_dir(run.join(Store::NAME)).unwrap().count();
        let steps = Store::of_run(&run).list().unwrap().into_iter().map(|(step, _)| step);
        let steps: Vec<_> = steps.collect();
        assert_eq!(steps.len(), left);
        (saved.map_err(|error| error.kind()), steps)
    };
    let midway = fixture.model.size() + 1;
    assert_eq!(save(usize::MAX), (Ok(()), vec![2]));
    assert_eq!(save(midway), (Err(ErrorKind::DiskFull), vec![2]));
    assert_eq!(save(usize::MAX), (Ok(()), vec![4, 2]));
    assert_eq!(save(midway), (Ok(()), vec![5, 4]));

    let newest = Store::of_run(&run).newest().unwrap().unwrap().checkpoint;
    let saved = Model::open(newest.weights_folder().unwrap()).unwrap();
    for (name, values) in weights(trainer, &fixture.model) {
        assert_eq!(saved.stored_weights().unwrap().read(&name), Ok(values), "{name}");
    }
}

#[test]
fn a_tensor_of_several_megabytes_is_read_back_in_small_batches() {
    let mut model = Model::new(1500, 512);
    let table = model.matrix("table", 1500, 512);
    model.input_layer("in", &[table], move |tape| tape.embed(table, None));
    model.output_layer("out", &[table], move |tape, x| tape.cross_entropy(&x, table));
    let settings = Settings { bucket_size: 1 << 30, ..settings() };
    let trainer = &mut start(&model, &settings, Kind::ZbH1, 1, &[1]);
    let mut snapshot = trainer.snapshot().unwrap()().unwrap();
    let sizes: Vec<_> = snapshot.source.0.iter().map(|fragment| fragment.bytes.len()).collect();
    assert_eq!(sizes, [2 << 20, 1500 * 512 * 4 - (2 << 20)]);
    let right = model.initial_tensor("table", settings.seed.into());
    assert!(snapshot.read_whole(&model, Quantity::Master, "table") == right);
    assert!(trainer.weight("table") == right);
}

#[test]
fn a_merge_has_the_same_bytes_in_ranges_of_any_size() {
    for fixture in ["untied", "gpt2"].map(Fixture::open) {
        let folder = tempfile::tempdir().unwrap();
        let adapter = folder.path().join("adapter");
        let model = fixture.model.with_lora(&Lora::new(3)).unwrap();
        let model = model.with_trained_tokens(&[0, 7, 8, 40].into());
        let shapes: BTreeMap<_, _> = model.tensors().into_iter().collect();
        let written = model.export(&adapter, Dtype::F32, |name, sink| {
            sink(&Vec::from_iter((0..shapes[name].iter().product()).map(|at| (at as f32).sin())))
        });
        written.unwrap();
        let model = Model::open(&adapter).unwrap();
        let [whole, by_rows, by_ranges] = [RANGE_LEN, 1, SMALL_RANGE_LEN].map(|range_len| {
            let to = folder.path().join(range_len.to_string());
            model.export_merged_in_ranges(&to, None, range_len, &StopToken::new()).unwrap();
            files_in(&to)
        });
        assert!(whole == by_rows && whole == by_ranges);
    }
}
