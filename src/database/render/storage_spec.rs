//! The fields of a database that its stored data depends on, and validation of updates to them.

use k8s_openapi::api::core::v1::ResourceRequirements;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::component::ResolvedDatabase;
use super::labels;
use super::major_version::resolve_major_version;
use super::replica_group_spec::ReplicaGroupSpec;
use super::spec::{
    IssuerName, StringMap, VolumeClaimSpec, VolumeClaimTemplate, canonicalize_quantities,
};
use crate::api::object::{ObjectExt, as_items};
use crate::api::{DecodeError, FieldError, ValidationErrors};

/// Serializes to a subset of a database's `spec`. The JSON is stored.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct StorageSpec {
    cluster_definition_ref: String,
    cluster_version_ref: String,
    component_specs: Vec<ComponentStorageSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct ComponentStorageSpec {
    name: String,
    component_def_ref: String,
    replicas: i32,
    resources: ResourceRequirements,
    volume_claim_templates: Vec<VolumeClaimTemplate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    major_version: Option<String>,
    /// Set if the component definition has `pennant.immutableTls`.
    #[serde(skip_serializing_if = "Option::is_none")]
    tls: Option<bool>,
    /// Set if the component definition has `pennant.peerTls`.
    #[serde(skip_serializing_if = "Option::is_none")]
    peer_issuer: Option<IssuerName>,
}

/// A storage spec with the field path of each component, for error messages.
#[derive(Clone)]
pub(crate) struct LocatedStorageSpec {
    pub(super) spec: StorageSpec,
    field_paths: StringMap,
    /// The ClusterDefinitions whose halted PVCs every component can start on.
    replaced_definitions: Vec<String>,
}

impl StorageSpec {
    fn from_database(database: &ResolvedDatabase) -> Self {
        let components = database
            .components
            .iter()
            .map(|component| ComponentStorageSpec {
                name: component.spec.name.clone(),
                component_def_ref: component.definition.name.clone(),
                replicas: component.spec.replicas,
                resources: component.spec.resources.clone(),
                volume_claim_templates: component.spec.volume_claim_templates.clone(),
                major_version: resolve_major_version(database, component),
                tls: component
                    .definition
                    .pennant
                    .immutable_tls
                    .then(|| database.requires_client_tls(component)),
                peer_issuer: (component.spec.issuer.as_ref())
                    .filter(|_| component.definition.has_peer_certificate())
                    .map(|issuer| issuer.name),
            });
        Self {
            cluster_definition_ref: database.spec.cluster_definition_ref.clone(),
            cluster_version_ref: database.spec.cluster_version_ref.clone(),
            component_specs: components.collect(),
        }
    }

    /// Returns this spec with its immutable fields replaced by the values in a member's
    /// `stateful_sets`.
    pub(crate) fn merge_stateful_sets(
        &self,
        stateful_sets: &[&Value],
    ) -> Result<Self, DecodeError> {
        let mut merged = self.clone();
        for stateful_set in stateful_sets {
            let label = |key| stateful_set.get_label(key).unwrap_or_default().to_owned();
            let ReplicaGroupSpec {
                volumes, tls_only, ..
            } = ReplicaGroupSpec::from_stateful_set(stateful_set)?.unwrap_or_default();
            let decode_template = |template: &Value| {
                let mut spec =
                    VolumeClaimSpec::deserialize(&template["spec"]).map_err(|error| {
                        DecodeError::new(stateful_set.to_key(), "spec.volumeClaimTemplates", &error)
                    })?;
                if let Some(volume) = volumes.iter().find(|volume| volume.name == template.name()) {
                    spec.resources.requests =
                        Some([("storage".to_owned(), Quantity(volume.size.clone()))].into());
                }
                Ok(VolumeClaimTemplate {
                    name: template.name().to_owned(),
                    spec,
                })
            };
            let volume_claim_templates = as_items(&stateful_set["spec"]["volumeClaimTemplates"])
                .iter()
                .map(decode_template)
                .collect::<Result<_, DecodeError>>()?;
            merged.cluster_definition_ref = label(labels::DEFINITION);
            merged
                .component_specs
                .retain(|component| component.name != label(labels::COMPONENT));
            merged.component_specs.push(ComponentStorageSpec {
                name: label(labels::COMPONENT),
                component_def_ref: label(labels::COMPONENT_DEFINITION),
                volume_claim_templates,
                tls: tls_only.then_some(true),
                ..ComponentStorageSpec::default()
            });
        }
        Ok(merged)
    }

    fn find_component(&self, name: &str) -> Option<&ComponentStorageSpec> {
        self.component_specs
            .iter()
            .find(|component| component.name == name)
    }

    fn zip_components<'a>(
        &'a self,
        old: &'a Self,
    ) -> impl Iterator<Item = (&'a ComponentStorageSpec, &'a ComponentStorageSpec)> {
        self.component_specs
            .iter()
            .filter_map(|new| Some((new, old.find_component(&new.name)?)))
    }
}

impl LocatedStorageSpec {
    pub(super) fn from_database(database: &ResolvedDatabase) -> Self {
        let fields = database
            .components
            .iter()
            .map(|component| (component.spec.name.clone(), component.field_path.clone()));
        let replaced_lists = database
            .components
            .iter()
            .map(|component| &component.definition.pennant.replaces);
        let mut replaced_definitions = replaced_lists.clone().next().cloned().unwrap_or_default();
        replaced_definitions.retain(|name| replaced_lists.clone().all(|list| list.contains(name)));
        Self {
            replaced_definitions,
            spec: StorageSpec::from_database(database),
            field_paths: fields.collect(),
        }
    }

    /// Fails if a database with the storage spec `old` cannot be updated to this one.
    pub(crate) fn validate_update_from(&self, old: &Self) -> Result<(), ValidationErrors> {
        ValidationErrors::ensure_empty(self.collect_update_errors(&old.spec))
    }

    fn get_field_path(&self, component: &str) -> String {
        self.field_paths.get(component).cloned().unwrap_or_default()
    }

    /// Returns the errors that prevent an update from `old` to this spec.
    pub(super) fn collect_update_errors(&self, old: &StorageSpec) -> Vec<FieldError> {
        if let Some(error) = validate_definition_unchanged(
            &old.cluster_definition_ref,
            &self.spec.cluster_definition_ref,
        ) {
            return vec![error];
        }
        let mut errors = self.collect_component_errors(old);
        for (new, old) in self.spec.zip_components(old) {
            if old.peer_issuer.is_some() && new.peer_issuer != old.peer_issuer {
                errors.push(FieldError::new(
                    format!("{}.issuer.name", self.get_field_path(&new.name)),
                    "cannot change, because pods of different issuers cannot replicate",
                ));
            }
            let field = format!("{}.volumeClaimTemplates", self.get_field_path(&new.name));
            let new_templates = &new.volume_claim_templates;
            let old_templates = &old.volume_claim_templates;
            if !new_templates
                .iter()
                .map(strip_storage_size)
                .eq(old_templates.iter().map(strip_storage_size))
            {
                errors.push(FieldError::new(
                    field,
                    "cannot change, except to increase the storage size",
                ));
                continue;
            }
            for (index, (new_template, old_template)) in
                new_templates.iter().zip(old_templates).enumerate()
            {
                if let Some(size) = new_template.get_requested_size()
                    && let Some(old_size) = old_template.get_requested_size()
                    && size < old_size
                {
                    let field = format!("{field}[{index}].spec.resources.requests.storage");
                    errors.push(FieldError::new(
                        field,
                        format!("cannot shrink from {old_size} to {size}"),
                    ));
                }
            }
        }
        errors
    }

    /// Returns the errors that prevent `database`, which has this spec, from adopting the PVCs of a
    /// database with the spec `halted`.
    pub(super) fn collect_recovery_errors(
        &self,
        halted: &StorageSpec,
        database: &Value,
    ) -> Vec<FieldError> {
        let is_allowed = |annotation| database.get_annotation(annotation) == Some("true");
        let build_mismatch_error =
            |field: String, old_value: &dyn std::fmt::Display, annotation: Option<&str>| {
                let hint = annotation
                    .map(|name| format!(" (the annotation {name}: \"true\" allows this change)"));
                FieldError::new(
                    field,
                    format!(
                        "was {old_value} in the halted database{}",
                        hint.unwrap_or_default()
                    ),
                )
            };
        let is_replacement = self
            .replaced_definitions
            .contains(&halted.cluster_definition_ref);
        if self.spec.cluster_definition_ref != halted.cluster_definition_ref && !is_replacement {
            return vec![build_mismatch_error(
                "spec.clusterDefinitionRef".into(),
                &halted.cluster_definition_ref,
                None,
            )];
        }
        let mut errors = self.collect_component_errors(halted);
        if self.spec.cluster_version_ref != halted.cluster_version_ref
            && !is_replacement
            && !is_allowed(labels::ALLOW_OTHER_VERSION)
        {
            let annotation = Some(labels::ALLOW_OTHER_VERSION);
            errors.push(build_mismatch_error(
                "spec.clusterVersionRef".into(),
                &halted.cluster_version_ref,
                annotation,
            ));
        }
        for (new, old) in self.spec.zip_components(halted) {
            let field = self.get_field_path(&new.name);
            if new.replicas != old.replicas {
                errors.push(build_mismatch_error(
                    format!("{field}.replicas"),
                    &old.replicas,
                    None,
                ));
            }
            let normalize_template = |template: &VolumeClaimTemplate| {
                (strip_storage_size(template), template.get_requested_size())
            };
            let has_same_templates = new
                .volume_claim_templates
                .iter()
                .map(normalize_template)
                .eq(old.volume_claim_templates.iter().map(normalize_template));
            let mut resources = old.resources.clone();
            canonicalize_quantities(&mut resources.limits);
            canonicalize_quantities(&mut resources.requests);
            for (name, is_equal) in [
                ("resources", resources == new.resources),
                ("volumeClaimTemplates", has_same_templates),
            ] {
                if !is_equal && !is_allowed(labels::ALLOW_OTHER_RESOURCES) {
                    errors.push(build_mismatch_error(
                        format!("{field}.{name}"),
                        &"different",
                        Some(labels::ALLOW_OTHER_RESOURCES),
                    ));
                }
            }
        }
        errors
    }

    fn collect_component_errors(&self, old: &StorageSpec) -> Vec<FieldError> {
        let mut errors = Vec::new();
        for removed in old
            .component_specs
            .iter()
            .filter(|component| self.spec.find_component(&component.name).is_none())
        {
            errors.push(FieldError::new(
                "spec.componentSpecs",
                format!("component {:?} cannot be removed", removed.name),
            ));
        }
        for new in &self.spec.component_specs {
            let field = self.get_field_path(&new.name);
            let old_tls = old
                .find_component(&new.name)
                .map(|old| old.tls == Some(true));
            if let Some((tls, old_tls)) = new.tls.zip(old_tls)
                && tls != old_tls
            {
                let message =
                    format!("cannot change from {old_tls}; restore a backup into a new database");
                errors.push(FieldError::new(format!("{field}.tls"), message));
            }
            match old.find_component(&new.name) {
                None => errors.push(FieldError::new(
                    field,
                    format!("component {:?} cannot be added", new.name),
                )),
                Some(old) if old.component_def_ref != new.component_def_ref => {
                    let message = format!("cannot change from {:?}", old.component_def_ref);
                    errors.push(FieldError::new(format!("{field}.componentDefRef"), message));
                }
                Some(old) => {
                    if let (Some(old), Some(new)) = (&old.major_version, &new.major_version)
                        && old != new
                    {
                        let message = format!(
                            "cannot change the major version from {old} to {new} in place; restore \
                             a logical backup into a new database"
                        );
                        errors.push(FieldError::new("spec.clusterVersionRef", message));
                    }
                }
            }
        }
        errors
    }
}

pub(crate) fn validate_definition_unchanged(old: &str, new: &str) -> Option<FieldError> {
    (old != new).then(|| {
        FieldError::new(
            "spec.clusterDefinitionRef",
            format!("cannot change from {old:?}"),
        )
    })
}

fn strip_storage_size(template: &VolumeClaimTemplate) -> VolumeClaimTemplate {
    let mut template = template.clone();
    template.spec.resources = Default::default();
    template
        .spec
        .volume_mode
        .take_if(|mode| mode == "Filesystem");
    template
}
