//! Separates the generated tokens of a string from its constant text, so that an upgrade can change
//! the host in a connection string and retain the password.

use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};
use similar::{Algorithm, DiffOp};

/// Shorter text between two tokens is part of one token, since it can be equal by chance.
const MIN_LITERAL_BYTES: usize = 4;
/// A longer range that differs is one token, which bounds the cost of the diff.
const MAX_DIFF_WORD_COUNT: usize = 1000;
/// How much of the text before a token must be unchanged for the token to be located.
const ANCHOR_BYTES: usize = 12;
const PEM_PREFIX: &str = "-----BEGIN ";
/// Also matches a block that is indented, or whose line breaks are escaped.
pub(super) const PEM_BLOCK_PATTERN: &str =
    r"-----BEGIN [A-Z ]+-----[A-Za-z0-9+/=\\ \r\n]+-----END [A-Z ]+-----";

/// The constant text before, between and after the tokens of a string.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct TokenPattern(Vec<String>);

pub(super) fn is_pem(text: &str) -> bool {
    text.contains(PEM_PREFIX)
}

/// Splits `text` into PEM blocks, alphanumeric runs and single characters.
fn split_words(text: &str) -> Vec<&str> {
    static WORD: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(&format!("(?s){PEM_BLOCK_PATTERN}|[A-Za-z0-9]+|.")).ok());
    let matches = WORD.iter().flat_map(|regex| regex.find_iter(text));
    matches.map(|word| word.as_str()).collect()
}

/// Whether the texts have the same words in a different order, as when a template iterates over the
/// unsorted `keys` of a map.
pub(super) fn is_reordering(first: &str, second: &str) -> bool {
    let [first, second] = [first, second].map(|text| {
        let mut words = split_words(text);
        words.sort_unstable();
        words
    });
    first == second
}

impl TokenPattern {
    /// The pattern of a string that is one token.
    pub(super) fn new_whole_value() -> Self {
        Self(vec![String::new(); 2])
    }

    /// Infers the pattern from two different samples.
    pub(super) fn from_samples(first: &str, second: &str) -> Self {
        let [first, second] = [first, second].map(split_words);
        let split_lines = |words: &[&str]| words.iter().filter(|word| **word == "\n").count();
        let mut pattern = Self(vec![String::new()]);
        if split_lines(&first) == split_lines(&second) {
            let is_line_end = |word: &&str| *word == "\n";
            let first_lines = first.split_inclusive(is_line_end);
            for (line, other) in first_lines.zip(second.split_inclusive(is_line_end)) {
                pattern.push_difference(line, other);
            }
        } else {
            pattern.push_difference(&first, &second);
        }
        let literal_bytes: usize = pattern.0.iter().map(String::len).sum();
        if literal_bytes < MIN_LITERAL_BYTES || pattern.0.len() < 2 {
            return Self::new_whole_value();
        }
        pattern
    }

    fn push_difference(&mut self, first: &[&str], second: &[&str]) {
        if first == second {
            return self.push_literal(first);
        }
        let prefix_length = first.iter().zip(second).take_while(|(a, b)| a == b).count();
        self.push_literal(&first[..prefix_length]);
        let (first, second) = (&first[prefix_length..], &second[prefix_length..]);
        let reversed_pairs = first.iter().rev().zip(second.iter().rev());
        let suffix_length = reversed_pairs.take_while(|(a, b)| a == b).count();
        let (first, suffix) = first.split_at(first.len() - suffix_length);
        let second = &second[..second.len() - suffix_length];
        self.push_token();
        if first.len().max(second.len()) <= MAX_DIFF_WORD_COUNT {
            for operation in similar::capture_diff_slices(Algorithm::Myers, first, second) {
                match operation {
                    DiffOp::Equal { .. } => self.push_literal(&first[operation.old_range()]),
                    _ => self.push_token(),
                }
            }
        }
        self.push_literal(suffix);
    }

    fn push_literal(&mut self, words: &[&str]) {
        if let Some(literal) = self.0.last_mut() {
            literal.extend(words.iter().copied());
        }
    }

    fn push_token(&mut self) {
        match self.0.as_mut_slice() {
            [_, .., literal] if literal.len() < MIN_LITERAL_BYTES && !literal.contains('\n') => {
                literal.clear()
            }
            _ => self.0.push(String::new()),
        }
    }

    pub(super) fn count_tokens(&self) -> usize {
        self.0.len().saturating_sub(1)
    }

    /// The text that precedes each token on its line, such as `password:`.
    pub(super) fn list_labels(&self) -> Vec<&str> {
        let literals = self.0.iter().take(self.count_tokens());
        literals
            .map(|literal| literal.trim_end().lines().last().unwrap_or_default().trim())
            .collect()
    }

    /// `None` if `text` does not match.
    pub(super) fn extract_tokens<'a>(&self, text: &'a str) -> Option<Vec<&'a str>> {
        let [prefix, separators @ .., suffix] = self.0.as_slice() else {
            return None;
        };
        let mut remainder = text
            .strip_prefix(prefix.as_str())?
            .strip_suffix(suffix.as_str())?;
        let mut tokens = Vec::new();
        for separator in separators {
            let (token, rest) = remainder.split_once(separator.as_str())?;
            tokens.push(token);
            remainder = rest;
        }
        tokens.push(remainder);
        Some(tokens)
    }

    /// Finds the tokens in `text`, whose constant text differs from this pattern's. Each follows the
    /// end of its label, has the length that it has in `sample`, and precedes the same character.
    pub(super) fn locate_tokens<'a>(&self, text: &'a str, sample: &str) -> Option<Vec<&'a str>> {
        let mut remainder = text;
        let mut tokens = Vec::new();
        for (literals, sample_token) in self.0.windows(2).zip(self.extract_tokens(sample)?) {
            let start =
                literals[0].ceil_char_boundary(literals[0].len().saturating_sub(ANCHOR_BYTES));
            let anchor = &literals[0][start..];
            let (token, rest) = remainder.match_indices(anchor).find_map(|(index, _)| {
                let (token, rest) =
                    remainder[index + anchor.len()..].split_at_checked(sample_token.len())?;
                let is_delimited = match literals[1].chars().next() {
                    Some(delimiter) => rest.starts_with(delimiter),
                    None => !rest.starts_with(char::is_alphanumeric),
                };
                is_delimited.then_some((token, rest))
            })?;
            tokens.push(token);
            remainder = rest;
        }
        Some(tokens)
    }

    /// Builds the text with `tokens`, of which there are at least [`Self::count_tokens`].
    pub(super) fn insert_tokens<'a>(&self, tokens: impl IntoIterator<Item = &'a str>) -> String {
        let tokens = tokens.into_iter().take(self.count_tokens()).chain([""]);
        let pairs = self.0.iter().zip(tokens);
        pairs
            .flat_map(|(literal, token)| [literal.as_str(), token])
            .collect()
    }
}
