//! Examples by number, from any number of files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::cache::TokenCache;
use super::corpus::{Corpus, Unshifted};
use super::example::Example;
use super::files::DataFile;
use super::form::DataForm;
use super::ingest::Ingest;
use super::mixture::{Mixture, WeightedSource};
use super::options::ReadOptions;
use super::order::ExampleOrder;
use super::preview::Preview;
use super::selection::Selection;
use super::sources::Source;
use super::store::StoredFile;
use super::summary::{DataSummary, ExampleCounts};
use super::tokenizer::Tokenizer;
use crate::error::{Error, Result};
use crate::setting::{DATA, DATA_WEIGHTS, EVAL_FRACTION, SEQ_LEN};

/// Mixed into the seed, so that the held-out examples are drawn independently of the shuffle.
const SPLIT_SALT: u64 = u64::from_be_bytes(*b"held out");

/// The examples of some files, in file order. Every one has been checked.
pub struct Dataset {
    corpus: Arc<Corpus>,
    /// For each file, its form in words.
    forms: Arc<[String]>,
    selection: Selection,
    summary: DataSummary,
    fingerprint: String,
    /// The counts of each file's selected examples.
    file_counts: Vec<ExampleCounts>,
    /// Empty unless its sources have weights.
    weighted_sources: Vec<WeightedSource>,
}

impl Dataset {
    /// Reads and checks all of the files, so that no fault in them can end a run halfway.
    pub fn open(files: &[PathBuf], tokenizer: &Tokenizer, options: &ReadOptions) -> Result<Self> {
        Self::open_with(files, &Ingest::new(tokenizer, options), &TokenCache::of_user())
    }

    pub(super) fn open_with(
        files: &[PathBuf],
        ingest: &Ingest,
        cache: &TokenCache,
    ) -> Result<Self> {
        let ReadOptions { seq_len, grows_to, ref columns, .. } = *ingest.options;
        let start = ingest.tokenizer.start().to_vec();
        let shortest = start.len().max(1) + 1;
        if seq_len < shortest {
            return Err(Error::input(format!(
                "a {SEQ_LEN} of {seq_len} leaves no token to predict; give at least {shortest}"
            )));
        }
        if files.is_empty() {
            return Err(Error::input(format!(
                "there is no data; name a text or JSONL file with {DATA}"
            )));
        }
        let sources = files.iter().map(|path| DataFile::detect(path, columns));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let store = cache.store(&sources, ingest)?;
        // A `text` row goes on in further windows, so only the other rows can raise the length.
        let whole_rows = store.parts().iter().filter(|part| part.kind != DataForm::TextRows);
        let longest = whole_rows.map(|part| part.found.longest_row).max().unwrap_or(0);
        let seq_len = grows_to.map_or(seq_len, |limit| seq_len.max(longest.min(limit)));
        let corpus = Arc::new(Corpus::new(store, start, seq_len)?);
        let parts = || sources.iter().zip(corpus.parts());
        let file_with =
            |pairs| parts().find(|(_, part)| part.length > 0 && part.kind.is_pairs() == pairs);
        if let (Some((pairs, _)), Some((other, part))) = (file_with(true), file_with(false)) {
            return Err(Error::input(format!(
                "{} holds preference pairs, and {} holds {}; one command takes only one of the two kinds",
                pairs.path.display(),
                other.path.display(),
                part.kind
            )));
        }
        let forms =
            parts().map(|(source, part)| describe(source, part.kind, ingest.tokenizer)).collect();
        let mut dataset = Self::of(&corpus, &forms, Selection::first(corpus.len()))?;

        let summary = &mut dataset.summary;
        for ((source, part), counts) in parts().zip(dataset.file_counts.iter().copied()) {
            if counts.lost_tokens > 0 && grows_to.is_some() {
                return Err(beyond_the_model(source, part, counts, seq_len));
            }
            if counts.trained_tokens == 0 {
                return Err(nothing_to_train(source.path, part, counts, seq_len));
            }
            summary.notes.add(&part.found.notes);
            if let Some(skipped) = &part.found.skipped {
                let first =
                    || format!("{}: {}", source.at_line(skipped.first_line), skipped.first_fault);
                summary.first_skipped.get_or_insert_with(first);
                summary.skipped_rows += skipped.rows;
            }
        }
        Ok(dataset)
    }

    /// Makes a data set of the selected examples, which it counts and hashes in one pass.
    fn of(corpus: &Arc<Corpus>, forms: &Arc<[String]>, selection: Selection) -> Result<Self> {
        let mut summary = DataSummary { seq_len: corpus.seq_len(), ..DataSummary::default() };
        let mut hasher = Sha256::new();
        let mut file_counts = Vec::new();
        for (file, form) in forms.iter().enumerate() {
            let mut counts = ExampleCounts::default();
            let is_selected = |number| selection.contains(number);
            corpus.scan(file, is_selected, |cut| {
                counts += cut.counts();
                cut.example().map(|example| hash(&example, &mut hasher))
            })?;
            if counts.examples > 0 && !summary.forms.contains(form) {
                summary.forms.push(form.clone());
            }
            summary.counts += counts;
            file_counts.push(counts);
        }
        let corpus = Arc::clone(corpus);
        let forms = Arc::clone(forms);
        let fingerprint = format!("{:x}", hasher.finalize());
        let weighted_sources = Vec::new();
        Ok(Self { corpus, forms, selection, summary, fingerprint, file_counts, weighted_sources })
    }

    /// Holds out a `fraction` of the examples, chosen by the seed alone, and returns the rest and
    /// then the held-out ones. Both keep file order and have something to train. Skipped rows and
    /// notes stay in the summary of the rest.
    pub fn split(self, fraction: f64, seed: u64) -> Result<(Self, Self)> {
        if !(fraction > 0.0 && fraction < 1.0) {
            return Err(Error::input(format!(
                "{EVAL_FRACTION} must be above 0 and below 1, such as 0.05, but is {fraction}"
            )));
        }
        let ExampleCounts { examples, untrained_rows, .. } = self.summary.counts;
        if examples - untrained_rows < 2 {
            return Err(Error::input(format!(
                "only one example has something to train, so none can be held out; add data, or \
                 leave out {EVAL_FRACTION}"
            )));
        }
        let count = ((examples as f64 * fraction).round() as usize).clamp(1, self.len() - 1);
        let order = ExampleOrder::new(self.len(), Some(seed ^ SPLIT_SALT));
        let drawn = || (0..examples).map(|position| order.index(position));
        // So that both sides have something to train, the first such example of the draw is always
        // held out and the last is always kept.
        let held = self.first_trained(drawn())?;
        let kept = self.first_trained(drawn().rev())?;
        let others = drawn().filter(|&index| index != held && index != kept);
        let mut indices: Vec<_> = [held].into_iter().chain(others).take(count).collect();
        indices.sort_unstable();

        let (rest, held_out) = self.selection.partition(&indices);
        let mut rest = Self::of(&self.corpus, &self.forms, rest)?;
        let held_out = Self::of(&self.corpus, &self.forms, held_out)?;
        rest.summary.notes = self.summary.notes;
        rest.summary.skipped_rows = self.summary.skipped_rows;
        rest.summary.first_skipped = self.summary.first_skipped;
        Ok((rest, held_out))
    }

    /// Notes the `sources` that its files came from, and gives each its weight, if there are any. Call it
    /// after any [`split`](Self::split).
    pub fn drawn_from(mut self, sources: &[Source], weights: &[f64]) -> Result<Self> {
        self.summary.sources.extend(sources.iter().filter_map(|source| source.description.clone()));
        let total_weight: f64 = weights.iter().sum();
        let epoch = self.len() as f64;
        let mut file_counts = self.file_counts.iter();
        for (source, weight) in sources.iter().zip(weights) {
            let mut counts = ExampleCounts::default();
            file_counts.by_ref().take(source.files.len()).for_each(|&of_file| counts += of_file);
            if counts.trained_tokens == 0 {
                return Err(Error::input(format!(
                    "{EVAL_FRACTION} leaves nothing of {} to train on, though {DATA_WEIGHTS} asks for \
                     it; hold out files of your own choice instead",
                    source.name
                )));
            }
            let share = weight / total_weight;
            let examples = counts.examples as usize;
            let mean_tokens = counts.mean_tokens();
            self.weighted_sources.push(WeightedSource { examples, mean_tokens, share });
            self.summary.sources.push(format!(
                "{} gives {:.1}% of the examples, in {:.2} passes an epoch",
                source.name,
                100.0 * share,
                share * epoch / examples as f64
            ));
            let hash = Sha256::digest(format!("{} {examples} {share:.9}", self.fingerprint));
            self.fingerprint = format!("{hash:x}");
        }
        Ok(self)
    }

    /// The order in which a run takes its examples. Without a seed, each source is in file order.
    pub fn order(&self, shuffle_seed: Option<u64>) -> Mixture {
        match self.weighted_sources.as_slice() {
            [] => Mixture::unweighted(self.len(), shuffle_seed),
            sources => Mixture::weighted(sources, shuffle_seed),
        }
    }

    /// The mean length of the examples that a run takes.
    pub fn mean_tokens(&self) -> f64 {
        match self.weighted_sources.as_slice() {
            [] => self.summary.mean_tokens(),
            sources => sources.iter().map(|source| source.share * source.mean_tokens).sum(),
        }
    }

    fn first_trained(&self, indices: impl Iterator<Item = usize>) -> Result<usize> {
        for index in indices {
            if self.example(index)?.trained_tokens() > 0 {
                return Ok(index);
            }
        }
        unreachable!("every data set has something to train")
    }

    /// How many examples there are: at least one. Rows with nothing to train count too.
    pub fn len(&self) -> usize {
        self.summary.counts.examples as usize
    }

    /// Reads an example. The examples were checked when the files were opened, so this fails only
    /// on an I/O error.
    pub fn example(&self, index: usize) -> Result<Example> {
        self.cut(index)?.1.example()
    }

    /// Decodes an example for display. Unlike [`example`](Self::example), it keeps the tokens after
    /// the last trained one.
    pub fn preview(&self, index: usize, tokenizer: &Tokenizer) -> Result<Preview> {
        let (kind, cut) = self.cut(index)?;
        Ok(Preview::new(&cut, kind, tokenizer))
    }

    fn cut(&self, index: usize) -> Result<(DataForm, Unshifted)> {
        assert!(index < self.len(), "example {index} of {}", self.len());
        self.corpus.get(self.selection.get(index as u64))
    }

    /// For each file, in order, the counts of the examples that come from it.
    pub fn file_counts(&self) -> &[ExampleCounts] {
        &self.file_counts
    }

    pub fn summary(&self) -> &DataSummary {
        &self.summary
    }

    /// The ids of the tokenizer's added tokens that occur in the files.
    pub fn added_tokens(&self) -> BTreeSet<u32> {
        self.corpus.parts().iter().flat_map(|part| &part.found.added_tokens).copied().collect()
    }

    /// A hash of the examples in order and of any weights, and not of the files' names or formats.
    pub fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }
}

fn hash(example: &Example, hasher: &mut Sha256) {
    let inputs = example.inputs().iter().copied();
    let targets = example.targets().iter().map(|target| target.unwrap_or(u32::MAX));
    let words: Vec<_> = inputs.chain(targets).map(u32::to_le_bytes).collect();
    hasher.update((words.len() as u64).to_le_bytes());
    hasher.update(words.as_flattened());
}

/// Says in words what a file was read as.
fn describe(source: &DataFile, kind: DataForm, tokenizer: &Tokenizer) -> String {
    let format = source.format_name().map_or(String::new(), |format| format!(" in {format}"));
    let bytes = if tokenizer.is_bytes() && !kind.is_ids() { " as bytes" } else { "" };
    let framing = match kind {
        DataForm::Alpaca | DataForm::Completions if tokenizer.has_chat_template() => ", as chats",
        DataForm::Alpaca | DataForm::Completions => ", without a chat template",
        DataForm::TextPairs if tokenizer.has_chat_template() => ", without the chat template",
        _ => "",
    };
    format!("{kind}{format}{bytes}{framing}")
}

fn beyond_the_model(
    source: &DataFile,
    part: &StoredFile,
    counts: ExampleCounts,
    limit: usize,
) -> Error {
    Error::input(format!(
        "{}: this row has {} tokens, and the model was made for {limit}. Such rows would lose {} \
         trained tokens. Shorten them, or cut them knowingly with {SEQ_LEN} {limit}",
        source.at_line(part.found.longest_line),
        part.found.longest_row,
        counts.lost_tokens
    ))
}

fn nothing_to_train(
    path: &Path,
    part: &StoredFile,
    counts: ExampleCounts,
    seq_len: usize,
) -> Error {
    let cause = match part.kind {
        _ if part.length == 0 => "it is empty; check the path, or leave the file out",
        _ if counts.truncated_rows > 0 => {
            &format!("every label in each row's first {seq_len} tokens is masked; raise {SEQ_LEN}")
        }
        DataForm::TextPairs | DataForm::ChatPairs | DataForm::IdPairs => {
            "no pair has a token after its prompt; fill in its completions"
        }
        DataForm::IdRows => {
            "every row is masked or has fewer than two ids; a row needs a label other than -100 \
             after its first"
        }
        DataForm::Text | DataForm::Tokens | DataForm::TextRows => {
            "it holds no text of two tokens or more; add text, or leave the file out"
        }
        DataForm::Messages | DataForm::ShareGpt | DataForm::Alpaca | DataForm::Completions => {
            "no row has an answer to learn; check that answers have the role `assistant`, and are \
             not empty"
        }
    };
    Error::input(format!("{} has nothing to train on: {cause}", path.display()))
}
