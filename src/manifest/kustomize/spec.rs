//! The kustomization fields that are built in process. Others require the kustomize executable.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::KustomizeBuildError;
use crate::api;
use crate::manifest::SourceLocation;

pub(crate) const USE_KUSTOMIZE_HINT: &str = "use `kustomize build | pennant apply -f -`";

pub(crate) type KeyValuePairs = BTreeMap<String, String>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Kustomization {
    api_version: Option<String>,
    kind: Option<String>,
    #[serde(rename = "metadata")]
    _metadata: Value,
    pub(crate) resources: Vec<String>,
    pub(crate) bases: Vec<String>,
    pub(crate) components: Vec<String>,
    pub(crate) config_map_generator: Vec<GeneratorSpec>,
    pub(crate) secret_generator: Vec<GeneratorSpec>,
    pub(crate) generator_options: GeneratorOptions,
    pub(crate) patches_strategic_merge: Vec<String>,
    pub(crate) patches: Vec<PatchSpec>,
    pub(crate) patches_json6902: Vec<PatchSpec>,
    pub(crate) namespace: String,
    pub(crate) name_prefix: String,
    pub(crate) name_suffix: String,
    pub(crate) labels: Vec<LabelsSpec>,
    pub(crate) common_labels: KeyValuePairs,
    pub(crate) common_annotations: KeyValuePairs,
    pub(crate) replicas: Vec<ReplicaCountSpec>,
    pub(crate) images: Vec<ImageRewriteSpec>,
    pub(crate) sort_options: Option<SortOptions>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SortOptions {
    /// Required. An `Option`, so that a key with different case is reported as unknown, not
    /// missing.
    pub(crate) order: Option<SortOrder>,
    pub(crate) legacy_sort_options: Option<KindOrder>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SortOrder {
    Legacy,
    Fifo,
}

/// The kinds that are sorted before and after all others.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct KindOrder {
    pub(crate) order_first: Vec<String>,
    pub(crate) order_last: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct GeneratorSpec {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) behavior: GeneratorBehavior,
    pub(crate) literals: Vec<String>,
    pub(crate) files: Vec<String>,
    pub(crate) envs: Vec<String>,
    pub(crate) env: Option<String>,
    pub(crate) options: GeneratorOptions,
    #[serde(rename = "type")]
    pub(crate) secret_type: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum GeneratorBehavior {
    #[default]
    #[serde(alias = "")]
    Create,
    Merge,
    Replace,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct GeneratorOptions {
    pub(crate) labels: KeyValuePairs,
    pub(crate) annotations: KeyValuePairs,
    pub(crate) disable_name_suffix_hash: bool,
    pub(crate) immutable: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PatchSpec {
    pub(crate) path: String,
    pub(crate) patch: String,
    pub(crate) target: Option<PatchTarget>,
    pub(crate) options: PatchOptions,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PatchOptions {
    pub(crate) allow_name_change: bool,
    pub(crate) allow_kind_change: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PatchTarget {
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) kind: String,
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) label_selector: String,
    pub(crate) annotation_selector: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct LabelsSpec {
    pub(crate) pairs: KeyValuePairs,
    pub(crate) include_selectors: bool,
    pub(crate) include_templates: bool,
    pub(crate) fields: Vec<LabelFieldSpec>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct LabelFieldSpec {
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) kind: String,
    pub(crate) path: String,
    pub(crate) create: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct ReplicaCountSpec {
    pub(crate) name: String,
    pub(crate) count: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ImageRewriteSpec {
    pub(crate) name: String,
    pub(crate) new_name: String,
    pub(crate) new_tag: String,
    pub(crate) digest: String,
}

impl Kustomization {
    pub(crate) fn from_value(
        value: Value,
        location: &SourceLocation,
    ) -> Result<Self, KustomizeBuildError> {
        let create_error = |field: &str, message: &str| {
            let field = field.trim_start_matches('.');
            location
                .locate_field(field)
                .create_error(format!("{field}: {message}").trim_start_matches(": "))
        };
        let (spec, unknown_fields): (Self, _) = api::decode_field(&json!({"": value}), "")
            .map_err(|error| {
                // The start of serde's message quotes the value, which may be secret.
                match error
                    .message
                    .rsplit_once(", expected ")
                    .map_or(error.message.as_str(), |(_, expected)| expected)
                {
                    "a string" => create_error(&error.field, "must be a string; quote the value"),
                    "a sequence" => create_error(&error.field, "must be a list"),
                    expected if expected.starts_with("struct ") => {
                        create_error(&error.field, "must be a map")
                    }
                    expected => create_error(&error.field, &format!("expected {expected}")),
                }
            })?;
        if let Some(field) = unknown_fields.first() {
            return Err(KustomizeBuildError::Unsupported(create_error(
                field,
                "this field requires the kustomize executable",
            )));
        }
        let expected_version = match spec.kind.as_deref() {
            None | Some("Kustomization") => "kustomize.config.k8s.io/v1beta1",
            Some("Component") => "kustomize.config.k8s.io/v1alpha1",
            Some(_) => {
                return Err(create_error("kind", "must be Kustomization or Component").into());
            }
        };
        if spec
            .api_version
            .as_deref()
            .is_some_and(|version| version != expected_version)
        {
            return Err(create_error("apiVersion", &format!("must be {expected_version}")).into());
        }
        Ok(spec)
    }

    pub(crate) fn is_component(&self) -> bool {
        self.kind.as_deref() == Some("Component")
    }
}
