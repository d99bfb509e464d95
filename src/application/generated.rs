//! Generated values: the fields that differ between two renders of one request. Each member gets
//! its own, and retains them through upgrades.

mod certificate;
mod password_hash;
mod pattern;
mod renewal;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use self::certificate::{CertificateRecord, select_renewable_texts};
use self::password_hash::PasswordDigests;
use self::pattern::{TokenPattern, is_pem, is_reordering};
use super::RenderOutput;
use super::field_path::{FieldDifference, get_field, get_field_mut, list_differences};
use super::output::pair_objects;
use crate::api::is_default;
use crate::api::object::{ObjectExt, ObjectKey};

/// The limit on the generated fields of one render.
const MAX_FIELD_COUNT: usize = 1000;
/// Above this size, a member's values that the current render does not use are dropped.
const MAX_RETAINED_BYTES: usize = 256 << 10;
/// A shorter token could occur in unrelated text.
const MIN_SHARED_TOKEN_BYTES: usize = 5;
const NAME_PATH: &str = "/metadata/name";

/// How a field's value maps to the text that has the tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum FieldEncoding {
    Text,
    Base64,
    /// A value that is not a string.
    Json,
}

impl FieldEncoding {
    fn decode_value(self, value: &Value) -> Option<String> {
        match self {
            Self::Text => value.as_str().map(str::to_owned),
            Self::Base64 => String::from_utf8(BASE64_STANDARD.decode(value.as_str()?).ok()?).ok(),
            Self::Json => Some(value.to_string()),
        }
    }

    fn encode_text(self, text: &str) -> Value {
        match self {
            Self::Text => text.into(),
            Self::Base64 => BASE64_STANDARD.encode(text).into(),
            Self::Json => serde_json::from_str(text).unwrap_or_default(),
        }
    }
}

/// A field whose value differs between two renders of one request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct GeneratedField {
    object_index: usize,
    /// The object's key, with `*` for the generated part of its name.
    object_id: String,
    path: String,
    encoding: FieldEncoding,
    pattern: TokenPattern,
    /// Whether the value is a hash of other generated content.
    is_checksum: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    password_digests: PasswordDigests,
    /// For a result of `encryptAES`: the digest of its arguments.
    #[serde(default, skip_serializing_if = "is_default")]
    plaintext_digest: String,
}

/// The generated values of one application on one member.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemberValues {
    /// By object id, then by field path.
    objects: BTreeMap<String, BTreeMap<String, StoredValue>>,
    #[serde(default, skip_serializing_if = "is_default")]
    certificates: CertificateRecord,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredValue {
    value: Value,
    encoding: FieldEncoding,
    pattern: TokenPattern,
    /// For a checksum: the digest of the content for which `value` was stored.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    content_digest: String,
    #[serde(default, skip_serializing_if = "is_default")]
    password_digests: PasswordDigests,
    #[serde(default, skip_serializing_if = "is_default")]
    plaintext_digest: String,
}

impl MemberValues {
    fn get_value(&self, field: &GeneratedField) -> Option<&StoredValue> {
        self.objects.get(&field.object_id)?.get(&field.path)
    }

    fn insert_value(&mut self, field: &GeneratedField, value: StoredValue) {
        let fields = self.objects.entry(field.object_id.clone()).or_default();
        fields.insert(field.path.clone(), value);
    }
}

impl GeneratedField {
    fn from_difference(object: &Value, difference: FieldDifference) -> Option<Self> {
        let FieldDifference {
            path,
            first,
            second,
        } = difference;
        let decode_samples = |encoding: FieldEncoding| {
            Some((
                encoding,
                encoding.decode_value(first)?,
                encoding.decode_value(second)?,
            ))
        };
        let is_secret = object.is_group_kind("", "Secret");
        let (encoding, first, second) = decode_samples(FieldEncoding::Base64)
            .filter(|(_, text, _)| (is_secret && path.starts_with("/data/")) || is_pem(text))
            .or_else(|| decode_samples(FieldEncoding::Text))
            .or_else(|| decode_samples(FieldEncoding::Json))?;
        if is_reordering(&first, &second) {
            return None;
        }
        let is_checksum = !path.starts_with("/data/") && is_checksum_field(&path, &first);
        Some(Self {
            object_index: 0,
            object_id: String::new(),
            pattern: if encoding == FieldEncoding::Json {
                TokenPattern::new_whole_value()
            } else {
                TokenPattern::from_samples(&first, &second)
            },
            path,
            encoding,
            is_checksum,
            password_digests: PasswordDigests::default(),
            plaintext_digest: String::new(),
        })
    }

    fn build_stored_value(&self, value: Value) -> StoredValue {
        StoredValue {
            value,
            encoding: self.encoding,
            pattern: self.pattern.clone(),
            content_digest: String::new(),
            password_digests: self.password_digests.clone(),
            plaintext_digest: self.plaintext_digest.clone(),
        }
    }

    /// The stored token for each token of this field's pattern. Tokens are paired by position if
    /// their count is unchanged, and otherwise by label and then by length.
    fn pair_tokens(&self, stored: &StoredValue, sample: &str) -> Option<Vec<Option<String>>> {
        let text = stored.encoding.decode_value(&stored.value)?;
        let tokens = stored.pattern.extract_tokens(&text)?;
        if tokens.len() == self.pattern.count_tokens() {
            return Some(
                tokens
                    .into_iter()
                    .map(|token| Some(token.to_owned()))
                    .collect(),
            );
        }
        let mut unpaired: Vec<_> = stored
            .pattern
            .list_labels()
            .into_iter()
            .zip(tokens)
            .collect();
        let mut take_token = |is_match: &dyn Fn(&(&str, &str)) -> bool| {
            let index = unpaired.iter().position(is_match)?;
            Some(unpaired.remove(index).1.to_owned())
        };
        let labels = self.pattern.list_labels().into_iter();
        let mut paired: Vec<_> = labels
            .map(|label| take_token(&|(stored_label, _)| *stored_label == label))
            .collect();
        for (token, sample) in paired.iter_mut().zip(self.pattern.extract_tokens(sample)?) {
            if token.is_none() {
                *token = take_token(&|(_, stored_token)| stored_token.len() == sample.len());
            }
        }
        Some(paired)
    }

    /// The stored tokens within this field's constant text. `None` if a token is missing.
    fn resolve_value(&self, stored: &StoredValue, sample: &Value) -> Option<Value> {
        let stored_value = Some(stored.value.clone());
        if stored.encoding != self.encoding || stored.pattern == self.pattern {
            return stored_value;
        }
        let texts = [&stored.value, sample].map(|value| self.encoding.decode_value(value));
        let [Some(text), Some(sample)] = texts else {
            return stored_value;
        };
        // The patterns then differ only in characters that two samples shared by chance.
        if text.len() == sample.len()
            && (self.pattern.extract_tokens(&text).is_some()
                || stored.pattern.extract_tokens(&sample).is_some())
        {
            return stored_value;
        }
        let Some(tokens) = self.pair_tokens(stored, &sample) else {
            return stored_value;
        };
        let tokens: Vec<_> = tokens.iter().map(Option::as_deref).collect::<Option<_>>()?;
        Some(
            self.encoding
                .encode_text(&self.pattern.insert_tokens(tokens)),
        )
    }

    /// The tokens of the `live` value within this field's constant text. `None` if `live` already
    /// has that text, or if its tokens cannot be located.
    fn update_constant_text(&self, live: &Value, sample: &Value) -> Option<Value> {
        let text = self.encoding.decode_value(live)?;
        if self.pattern.extract_tokens(&text).is_some() {
            return None;
        }
        let tokens = self
            .pattern
            .locate_tokens(&text, &self.encoding.decode_value(sample)?)?;
        Some(
            self.encoding
                .encode_text(&self.pattern.insert_tokens(tokens)),
        )
    }

    /// The tokens of `value`, or none if it does not match.
    fn list_tokens(&self, value: &Value) -> Vec<String> {
        let text = self.encoding.decode_value(value).unwrap_or_default();
        let tokens = self.pattern.extract_tokens(&text).unwrap_or_default();
        tokens.into_iter().map(str::to_owned).collect()
    }
}

fn is_checksum_field(path: &str, sample: &str) -> bool {
    let path = path.to_ascii_lowercase();
    let is_in_metadata = path.contains("/metadata/");
    sample.len() >= 8
        && sample.bytes().all(|byte| byte.is_ascii_hexdigit())
        && (path.contains("checksum")
            || (is_in_metadata && (path.contains("hash") || sample.len() == 64)))
}

impl RenderOutput {
    /// Records the fields that differ in `other_objects`, a second render of the same request.
    pub(crate) fn detect_generated_fields(
        &mut self,
        other_objects: &[Value],
    ) -> Result<(), String> {
        let counterparts = pair_objects(&self.objects, other_objects);
        if other_objects.len() != self.objects.len() || counterparts.contains(&None) {
            return Err("two renders of the same values produced different sets of objects".into());
        }
        let mut id_counts: HashMap<String, usize> = HashMap::new();
        let pairs = self.objects.iter().zip(counterparts.iter().flatten());
        for (object_index, (object, counterpart)) in pairs.enumerate() {
            let differences = list_differences(object, counterpart);
            if self.generated_fields.len() + differences.len() > MAX_FIELD_COUNT {
                return Err(format!(
                    "the chart generates more than {MAX_FIELD_COUNT} fields"
                ));
            }
            let fields: Vec<_> = differences
                .into_iter()
                .filter_map(|difference| GeneratedField::from_difference(object, difference))
                .collect();
            if fields.is_empty() {
                continue;
            }
            let name = match fields.iter().find(|field| field.path == NAME_PATH) {
                Some(field) => field.pattern.insert_tokens(std::iter::repeat("*")),
                None => object.name().to_owned(),
            };
            let mut object_id = format!("{} {}/{name}", object.kind(), object.namespace());
            let id_count = id_counts.entry(object_id.clone()).or_default();
            *id_count += 1;
            if *id_count > 1 {
                object_id += &format!(" {id_count}");
            }
            self.generated_fields
                .extend(fields.into_iter().map(|field| GeneratedField {
                    object_index,
                    object_id: object_id.clone(),
                    ..field
                }));
        }
        self.identify_certificates(&counterparts);
        Ok(())
    }

    pub(crate) fn has_generated_values(&self) -> bool {
        !self.generated_fields.is_empty()
    }

    /// Whether `objects[index]` has a generated field.
    pub(crate) fn is_generated(&self, index: usize) -> bool {
        !self.get_object_fields(index).is_empty()
    }

    fn get_object_fields(&self, index: usize) -> &[GeneratedField] {
        let fields = &self.generated_fields;
        let start = fields.partition_point(|field| field.object_index < index);
        &fields[start..fields.partition_point(|field| field.object_index <= index)]
    }

    fn get_sample(&self, field: &GeneratedField) -> Option<&Value> {
        get_field(self.objects.get(field.object_index)?, &field.path)
    }

    fn resolve_field(&self, field: &GeneratedField, values: &MemberValues) -> Option<Value> {
        let stored = values.get_value(field)?;
        if !field.is_checksum {
            return field.resolve_value(stored, self.get_sample(field)?);
        }
        let content_digest = self.compute_content_digest(values)?;
        if content_digest == stored.content_digest {
            return Some(stored.value.clone());
        }
        let digits = hex::encode(Sha256::digest(format!("{}{content_digest}", stored.value)));
        let length = self.get_sample(field)?.as_str()?.len();
        Some(
            digits
                .chars()
                .cycle()
                .take(length)
                .collect::<String>()
                .into(),
        )
    }

    /// The digest of a member's data in the Secrets and ConfigMaps that have generated values. A
    /// checksum that differs between renders covers one of those, so it changes with this digest.
    fn compute_content_digest(&self, values: &MemberValues) -> Option<String> {
        let mut hasher = Sha256::new();
        let objects = self
            .generated_fields
            .chunk_by(|a, b| a.object_index == b.object_index);
        for fields in objects {
            let object = self.objects.get(fields[0].object_index)?;
            if !matches!(object.kind(), "Secret" | "ConfigMap") {
                continue;
            }
            let mut object = object.clone();
            for field in fields.iter().filter(|field| !field.is_checksum) {
                *get_field_mut(&mut object, &field.path)? = self.resolve_field(field, values)?;
            }
            hasher.update(format!("{}{}", object["data"], object["binaryData"]));
        }
        Some(hex::encode(hasher.finalize()))
    }

    /// Returns `objects[index]` with a member's `values`. `None` if one is missing.
    pub(crate) fn substitute_object(&self, index: usize, values: &MemberValues) -> Option<Value> {
        let mut object = self.objects.get(index)?.clone();
        for field in self.get_object_fields(index) {
            *get_field_mut(&mut object, &field.path)? = self.resolve_field(field, values)?;
        }
        Some(object)
    }

    /// Returns `objects[index]` with the word `generated` for each generated token, for previews.
    pub(crate) fn substitute_placeholders(&self, index: usize) -> Value {
        let mut object = self.objects.get(index).cloned().unwrap_or_default();
        for field in self.get_object_fields(index) {
            let Some(value) = get_field_mut(&mut object, &field.path) else {
                continue;
            };
            let text = field.pattern.insert_tokens(std::iter::repeat("generated"));
            *value = match field.encoding {
                FieldEncoding::Json if value.is_number() => 0.into(),
                FieldEncoding::Json => text.into(),
                FieldEncoding::Text if field.path.starts_with("/data/") && is_binary(value) => {
                    FieldEncoding::Base64.encode_text(&text)
                }
                encoding => encoding.encode_text(&text),
            };
        }
        object
    }

    /// Returns `previous` with a value for every generated field. A missing value is taken from the
    /// member's `live` objects, as `lookup` would take it, or else from `fresh`, another render of
    /// the same request. An outdated value is replaced from `fresh`.
    pub(crate) fn collect_values(
        &self,
        previous: &MemberValues,
        live: &[Value],
        fresh: &Self,
        now: Timestamp,
    ) -> MemberValues {
        let should_renew = self.should_renew_certificates(previous, now);
        let mut values = previous.clone();
        self.adopt_live_values(&mut values, live);
        self.adopt_renamed_values(&mut values);
        self.add_fresh_values(&mut values, fresh, should_renew);
        values.certificates = self.build_certificate_record(&values, now);
        let content_digest = self.compute_content_digest(&values).unwrap_or_default();
        for field in self
            .generated_fields
            .iter()
            .filter(|field| field.is_checksum)
        {
            let fields = values.objects.get_mut(&field.object_id);
            if let Some(stored) = fields.and_then(|fields| fields.get_mut(&field.path))
                && stored.content_digest.is_empty()
            {
                stored.content_digest.clone_from(&content_digest);
            }
        }
        if serde_json::to_vec(&values).is_ok_and(|json| json.len() > MAX_RETAINED_BYTES) {
            let used_ids = self.list_object_ids();
            values
                .objects
                .retain(|id, _| used_ids.contains(id.as_str()));
        }
        values
    }

    /// Gives the placeholders of [`Self::substitute_placeholders`] to the fields of `installed`
    /// whose values an adoption retains.
    pub(crate) fn mask_retained_values(&self, installed: &mut [Value]) {
        let now = Timestamp::UNIX_EPOCH;
        let values = self.collect_values(&MemberValues::default(), installed, self, now);
        for index in (0..self.objects.len()).filter(|index| self.is_generated(*index)) {
            let key = self.objects[index].to_key();
            let Some(object) = installed.iter_mut().find(|object| object.to_key() == key) else {
                continue;
            };
            let placeholders = self.substitute_placeholders(index);
            for field in self.get_object_fields(index) {
                if let Some(value) = get_field_mut(object, &field.path)
                    && self.resolve_field(field, &values).as_ref() == Some(value)
                    && let Some(placeholder) = get_field(&placeholders, &field.path)
                {
                    value.clone_from(placeholder);
                } else if let Some(value) = get_field_mut(object, &field.path) {
                    *value = "*** (before)".into();
                }
            }
        }
    }

    fn list_object_ids(&self) -> HashSet<&str> {
        let fields = self.generated_fields.iter();
        fields.map(|field| field.object_id.as_str()).collect()
    }

    fn adopt_live_values(&self, values: &mut MemberValues, live: &[Value]) {
        let live: HashMap<ObjectKey, _> = live
            .iter()
            .map(|object| (object.to_key(), object))
            .collect();
        for field in &self.generated_fields {
            let build_stored_value = || {
                let object = live.get(&self.objects.get(field.object_index)?.to_key())?;
                let value = get_field(object, &field.path).filter(|value| *value != "")?;
                let updated = field.update_constant_text(value, self.get_sample(field)?);
                Some(field.build_stored_value(updated.unwrap_or_else(|| value.clone())))
            };
            if values.get_value(field).is_none()
                && let Some(stored) = build_stored_value()
            {
                values.insert_value(field, stored);
            }
        }
    }

    /// A renamed object retains the values of the one object of its kind that is no longer rendered
    /// and has the same field. Certificates are excluded, since they name the renamed Services.
    fn adopt_renamed_values(&self, values: &mut MemberValues) {
        let used_ids = self.list_object_ids();
        for field in &self.generated_fields {
            let kind = field.object_id.split(' ').next();
            let mut candidates = values
                .objects
                .iter()
                .filter(|(id, _)| id.split(' ').next() == kind && !used_ids.contains(id.as_str()))
                .filter_map(|(_, fields)| fields.get(&field.path));
            if values.get_value(field).is_none()
                && field.path != NAME_PATH
                && let Some(stored) = candidates.next().cloned()
                && candidates.all(|other| other.value == stored.value)
                && !stored
                    .encoding
                    .decode_value(&stored.value)
                    .is_some_and(|text| is_pem(&text))
            {
                values.insert_value(field, stored);
            }
        }
    }

    fn add_fresh_values(&self, values: &mut MemberValues, fresh: &Self, should_renew: bool) {
        let counterparts = pair_objects(&self.objects, &fresh.objects);
        let get_fresh_value = |field: &GeneratedField| field.get_paired_value(&counterparts);
        let blocks = self.list_pem_blocks(|field| get_fresh_value(field).filter(|_| should_renew));
        let renewed_texts = select_renewable_texts(&blocks);
        let has_renewed_text = |text: &str| {
            (renewed_texts.iter()).any(|renewed| text.contains(renewed) || renewed.contains(text))
        };
        // A new field can repeat a token that the member already has in another field.
        let mut replacements = Vec::new();
        let mut missing_fields = Vec::new();
        let outdated_fields: Vec<_> = (self.generated_fields.iter())
            .filter(|field| field.has_outdated_hash(values))
            .collect();
        for field in &self.generated_fields {
            let Some(fresh_value) = get_fresh_value(field) else {
                continue;
            };
            if field.has_outdated_ciphertext(values) {
                values.insert_value(field, field.build_stored_value(fresh_value.clone()));
            }
            let text = field.encoding.decode_value(fresh_value).unwrap_or_default();
            let is_renewed = renewed_texts.iter().any(|renewed| text.contains(renewed));
            let stored =
                (values.get_value(field).filter(|_| !is_renewed)).zip(self.get_sample(field));
            match stored.and_then(|(stored, sample)| field.resolve_value(stored, sample)) {
                Some(value) => {
                    let tokens = field.list_tokens(fresh_value).into_iter();
                    replacements.extend(tokens.zip(field.list_tokens(&value)));
                }
                None => missing_fields.push((field, fresh_value)),
            }
        }
        for (field, fresh_value) in &missing_fields {
            let text = field.encoding.decode_value(fresh_value).unwrap_or_default();
            let stored = values.get_value(field);
            let stored_tokens = stored.and_then(|stored| field.pair_tokens(stored, &text));
            let pairs = field
                .list_tokens(fresh_value)
                .into_iter()
                .zip(stored_tokens.unwrap_or_default());
            replacements.extend(pairs.filter_map(|(fresh, stored)| Some((fresh, stored?))));
        }
        replacements.retain(|(fresh_token, _)| {
            fresh_token.len() >= MIN_SHARED_TOKEN_BYTES && !has_renewed_text(fresh_token)
        });
        for (field, fresh_value) in missing_fields {
            let value = match field.encoding.decode_value(fresh_value) {
                Some(text) => field
                    .encoding
                    .encode_text(&replace_tokens(text, &replacements)),
                None => fresh_value.clone(),
            };
            values.insert_value(field, field.build_stored_value(value));
        }
        for field in outdated_fields {
            let compute_value = || {
                let value =
                    field.resolve_value(values.get_value(field)?, self.get_sample(field)?)?;
                field.replace_hashes(&value, get_fresh_value(field)?)
            };
            if let Some(value) = compute_value() {
                values.insert_value(field, field.build_stored_value(value));
            }
        }
    }
}

/// Whether `value` is base64 of bytes that are not UTF-8.
fn is_binary(value: &Value) -> bool {
    let bytes = value
        .as_str()
        .and_then(|text| BASE64_STANDARD.decode(text).ok());
    bytes.is_some_and(|bytes| str::from_utf8(&bytes).is_err())
}

/// Replaces each first token of `replacements` with the second, also where it is in base64.
fn replace_tokens(mut text: String, replacements: &[(String, String)]) -> String {
    for (fresh_token, stored_token) in replacements {
        let encoded = [fresh_token, stored_token].map(|token| BASE64_STANDARD.encode(token));
        text = text
            .replace(fresh_token, stored_token)
            .replace(&encoded[0], &encoded[1]);
    }
    text
}
