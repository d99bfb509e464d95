//! Decides which of a member's generated values are outdated: certificates, and the results of
//! salted functions whose arguments have changed.

use jiff::Timestamp;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::certificate::{
    CertificateRecord, PemBlock, compute_renewal_time, list_certificate_ids, list_generated_blocks,
};
use super::{GeneratedField, MemberValues};
use crate::application::RenderOutput;
use crate::application::field_path::get_field;
use crate::application::output::pair_objects;

impl MemberValues {
    /// When the member's certificates must be replaced, if it has any.
    pub(crate) fn get_renewal_time(&self) -> Option<Timestamp> {
        self.certificates.renew_at
    }
}

impl GeneratedField {
    pub(super) fn has_outdated_ciphertext(&self, values: &MemberValues) -> bool {
        !self.plaintext_digest.is_empty()
            && (values.get_value(self))
                .is_some_and(|stored| stored.plaintext_digest != self.plaintext_digest)
    }

    /// The field's value in a render whose objects are paired as `counterparts`.
    pub(super) fn get_paired_value<'a>(
        &self,
        counterparts: &[Option<&'a Value>],
    ) -> Option<&'a Value> {
        get_field((*counterparts.get(self.object_index)?)?, &self.path)
    }

    fn list_blocks(&self, value: Option<&Value>, other: Option<&Value>) -> Vec<PemBlock> {
        let [text, other_text] = [value, other]
            .map(|value| value.and_then(|value| self.encoding.decode_value(value)))
            .map(Option::unwrap_or_default);
        list_generated_blocks(&text, &other_text)
    }
}

impl RenderOutput {
    /// Whether one of `values` was generated from other arguments than this render's.
    pub(crate) fn has_outdated_values(&self, values: &MemberValues) -> bool {
        !self.certificate_ids.is_subset(&values.certificates.ids)
            || (self.generated_fields.iter()).any(|field| {
                field.has_outdated_hash(values) || field.has_outdated_ciphertext(values)
            })
    }

    /// False if `values` has no certificate yet, so that one which is adopted stays.
    pub(super) fn should_renew_certificates(&self, values: &MemberValues, now: Timestamp) -> bool {
        let record = &values.certificates;
        (!self.certificate_ids.is_subset(&record.ids)
            || record.renew_at.is_some_and(|time| time <= now))
            && self
                .build_certificate_record(values, now)
                .renew_at
                .is_some()
    }

    /// The certificates and keys in the values of `get_value`, except those that the samples have.
    pub(super) fn list_pem_blocks<'a>(
        &self,
        get_value: impl Fn(&GeneratedField) -> Option<&'a Value>,
    ) -> Vec<PemBlock> {
        (self.generated_fields.iter())
            .flat_map(|field| field.list_blocks(get_value(field), self.get_sample(field)))
            .collect()
    }

    pub(super) fn build_certificate_record(
        &self,
        values: &MemberValues,
        now: Timestamp,
    ) -> CertificateRecord {
        let blocks = self.list_pem_blocks(|field| Some(&values.get_value(field)?.value));
        CertificateRecord {
            ids: self.certificate_ids.clone(),
            renew_at: compute_renewal_time(&blocks, now),
        }
    }

    /// Identifies the certificates by what the samples and `counterparts` have in common.
    pub(super) fn identify_certificates(&mut self, counterparts: &[Option<&Value>]) {
        let other_blocks = self.list_pem_blocks(|field| field.get_paired_value(counterparts));
        let blocks: Vec<_> = (self.generated_fields.iter())
            .flat_map(|field| {
                field.list_blocks(self.get_sample(field), field.get_paired_value(counterparts))
            })
            .collect();
        self.certificate_ids = list_certificate_ids(&blocks, &other_blocks);
    }

    /// Records the arguments of `encryptAES`. In `renders`, that function prints them instead, so a
    /// field that is equal in both has no other random part.
    pub(crate) fn identify_plaintexts(&mut self, renders: &[Vec<Value>; 2]) {
        let counterparts = (renders.each_ref()).map(|objects| pair_objects(&self.objects, objects));
        for field in &mut self.generated_fields {
            let [first, second] =
                (counterparts.each_ref()).map(|objects| field.get_paired_value(objects));
            if let Some(value) = first.filter(|_| first == second && !field.is_checksum) {
                field.plaintext_digest = hex::encode(Sha256::digest(value.to_string()));
            }
        }
    }
}
