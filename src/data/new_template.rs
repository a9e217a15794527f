//! Gives a model another chat template, and its tokenizer the markers that the template writes.
//!
//! The result is the tokenizer's files as a trained model will have them. Training reads those same
//! files, so that no other tool can come to other ids.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::chat::{DEFAULT_TEMPLATE, Template, TemplateSource};
use super::template_donor::{TemplateDonor, is_tag};
use super::tokenizer::{Tokenizer, failed};
use super::tokenizer_settings::{DECODER, TokenizerSettings};
use crate::error::{Error, Result};
use crate::model::Marker;
use crate::model::hf::ModelFolder;
use crate::model::hf::names::{
    ADDED_TOKENS, CHAT_TEMPLATE, NAMED_TEMPLATES, PROCESSOR_TEMPLATE, SPECIAL_TOKENS, TOKENIZER,
    TOKENIZER_CONFIG,
};
use crate::setting::CHAT_TEMPLATE as SETTING;

const START: &str = "bos_token";
const END: &str = "eos_token";

/// Each file's new text, or None if it is removed.
type FileChanges = BTreeMap<String, Option<String>>;

pub struct NewTemplate {
    /// The model's folder, as if its tokenizer had come with the template.
    pub folder: ModelFolder,
    /// The added tokens that the template writes, but for the model's own start and end, in the order of their ids.
    pub markers: Vec<Marker>,
}

impl NewTemplate {
    /// Fits the template of `donor`, a file or a model, to the tokenizer in `folder`. Fitting the
    /// result's own template to the same tokenizer gives the same result again.
    pub fn fit(folder: &ModelFolder, donor: &str) -> Result<Self> {
        TemplateDonor::open(donor)
            .and_then(|donor| Fitting::new(folder, donor)?.finish())
            .map_err(|error| error.within(format_args!("{SETTING} {donor}")))
    }
}

struct Fitting<'a> {
    folder: &'a ModelFolder,
    donor: TemplateDonor,
    settings: TokenizerSettings,
    before: Tokenizer,
    tokenizer: tokenizers::Tokenizer,
}

impl<'a> Fitting<'a> {
    fn new(folder: &'a ModelFolder, donor: TemplateDonor) -> Result<Self> {
        let before = Tokenizer::open(folder)?;
        let tokenizer = before.backend().cloned().ok_or_else(|| {
            Error::input(format!(
                "the model has no {TOKENIZER}, so the template's tokens cannot be added to it"
            ))
        })?;
        Ok(Self { folder, donor, settings: TokenizerSettings::read(folder)?, before, tokenizer })
    }

    fn finish(mut self) -> Result<NewTemplate> {
        self.define_missing_variables();
        self.open_with_start_token()?;
        let samples = self.template().sample_texts()?.concat();
        self.add(self.donor.markers_in(&samples))?;
        // Whatever it looks like, only a single token can stop a model.
        let ending = self.closing().unwrap_or_default();
        let tag = ending.split_inclusive('>').next().filter(|first| is_tag(first));
        self.add(tag.map(|tag| AddedToken::from(tag, true)))?;

        let end = self.closing().filter(|closing| self.added_tokens().contains(closing));
        let old_end = self.settings.token(END).map(String::from);
        if end.is_some() && end != old_end {
            old_end.iter().for_each(|old| self.define(END, old));
        }
        let markers = self.markers_in(&samples)?;
        Ok(NewTemplate { folder: self.folder.with_changes(self.changes(end)?), markers })
    }

    /// The template keeps the model's own start and end tokens, which that has learnt. Any other
    /// named token that the model lacks is the donor's.
    fn define_missing_variables(&mut self) {
        let end = self.before.end().and_then(|id| self.tokenizer.id_to_token(id));
        let own =
            [(START.into(), String::new())].into_iter().chain(end.map(|end| (END.into(), end)));
        let all: Vec<_> = own.chain(self.donor.named_tokens.clone()).collect();
        for (name, text) in all {
            if self.settings.token(&name).is_none() {
                self.define(&name, &text);
            }
        }
    }

    /// Sets a variable at the top of each template that reads it, and does not set it yet.
    fn define(&mut self, name: &str, text: &str) {
        let statement = format!("{{% set {name} = ");
        for TemplateSource { text: template, .. } in self.donor.templates.values_mut() {
            if template.contains(name) && !template.contains(&statement) {
                // The line feed after a statement is not rendered.
                template.insert_str(0, &format!("{statement}{} %}}\n", Value::from(text)));
            }
        }
    }

    /// A model that has always seen its start token needs it before a chat too. llama.cpp would add
    /// it in any case, and transformers only if the template writes it.
    fn open_with_start_token(&mut self) -> Result<()> {
        let ids = self.before.start().iter();
        let start: String = ids.filter_map(|&id| self.tokenizer.id_to_token(id)).collect();
        if !self.template().sample_texts()?[0].starts_with(&start) {
            for TemplateSource { text, .. } in self.donor.templates.values_mut() {
                text.insert_str(0, &format!("{{{{ {} }}}}", Value::from(start.as_str())));
            }
        }
        Ok(())
    }

    fn template(&self) -> Template {
        Template::new(
            self.donor.templates.clone(),
            self.settings.named_tokens(),
            self.added_tokens(),
        )
    }

    /// What follows the last answer: a token, or else all of the text up to the end.
    fn closing(&self) -> Option<String> {
        self.template().stops().into_iter().next()
    }

    fn added_tokens(&self) -> Vec<String> {
        self.tokenizer.get_added_vocabulary().get_vocab().keys().cloned().collect()
    }

    fn add(&mut self, tokens: impl IntoIterator<Item = AddedToken>) -> Result<()> {
        let known = self.added_tokens();
        let new = tokens.into_iter().filter(|token| !known.contains(&token.content));
        let new = new.unique_by(|token| token.content.clone()).map(|token| token.normalized(false));
        self.tokenizer.add_tokens(new.collect::<Vec<_>>()).map(drop).map_err(failed)
    }

    fn markers_in(&self, samples: &str) -> Result<Vec<Marker>> {
        let mut as_text = self.before.backend().expect("checked at the start").clone();
        as_text.set_encode_special_tokens(true);
        let by_id = BTreeMap::from_iter(self.tokenizer.get_added_tokens_decoder());
        let is_learnt =
            |id: u32| self.before.start().contains(&id) || self.before.end() == Some(id);
        let used = by_id
            .into_iter()
            .filter(|(id, token)| samples.contains(&token.content) && !is_learnt(*id));
        used.map(|(id, token)| {
            let spelled = as_text.encode(token.content.as_str(), false).map_err(failed)?;
            let lengths = spelled.get_offsets().iter().map(|(start, end)| end - start);
            let subwords = spelled.get_ids().iter().copied().zip(lengths).collect();
            Ok(Marker { id, is_new: as_text.id_to_token(id).is_none(), subwords })
        })
        .collect()
    }

    /// `end` becomes the end token, since llama.cpp and others stop at no other.
    fn changes(&self, end: Option<String>) -> Result<FileChanges> {
        // The config takes over from the older files, which would otherwise contradict it.
        let superseded = [SPECIAL_TOKENS, ADDED_TOKENS, PROCESSOR_TEMPLATE].map(String::from);
        let removed = superseded.into_iter().chain(self.folder.named_templates());
        let mut changes: FileChanges = removed.map(|name| (name, None)).collect();
        for (&name, template) in &self.donor.templates {
            let file = match name {
                DEFAULT_TEMPLATE => CHAT_TEMPLATE.into(),
                _ => format!("{NAMED_TEMPLATES}/{name}.jinja"),
            };
            changes.insert(file, Some(template.text.clone()));
        }

        let by_id = BTreeMap::from_iter(self.tokenizer.get_added_tokens_decoder());
        let mut config = self.settings.all().clone();
        config.shift_remove("chat_template");
        config.insert(DECODER.into(), json!(by_id));
        config.extend(end.map(|end| (END.into(), end.into())));
        changes.insert(TOKENIZER_CONFIG.into(), Some(format!("{:#}\n", Value::from(config))));

        let listed = by_id.iter().map(|(id, token)| {
            let mut token = json!(token);
            token["id"] = json!(id);
            token
        });
        let mut tokenizer = self.folder.json(TOKENIZER)?.fields;
        tokenizer.insert("added_tokens".into(), listed.collect());
        changes.insert(TOKENIZER.into(), Some(Value::from(tokenizer).to_string()));
        Ok(changes)
    }
}
