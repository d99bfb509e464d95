//! Previews an edited policy with `pennant diff` and `pennant lint`, using only reads.
//!
//! The values that a policy writes to Secrets are replaced on both sides of the diff. They are never
//! restored, since an edit could direct them to an object that is not masked.

use anyhow::ensure;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::rollout::MAX_CHANGE_COUNT;
use crate::api::object::{ObjectExt, ObjectKey, as_items};
use crate::api::selector::matches_pattern;
use crate::api::{self, KnownResource};
use crate::cli::app::renderer::render_application;
use crate::cli::preview::diff::read_affected_templates;
use crate::cli::preview::live::NamespaceScope;
use crate::cli::ui::reader::{PageReader, PlanInputCache};
use crate::cli::ui::templates::render_template;
use crate::manifest::parse_manifests;
use crate::preview::diff::{DiffOptions, build_diff_view, compute_diff};
use crate::preview::lint::collect_findings;
use crate::preview::{InputMode, SecretVisibility, SourceLocations};

/// Whether a patch at the JSON Pointer `path` can write the data of a Secret.
fn can_write_secret_data(path: &Value) -> bool {
    let field = path
        .as_str()
        .unwrap_or_default()
        .split('/')
        .nth(1)
        .unwrap_or_default();
    matches!(field, "" | "data" | "stringData") || field.contains('$')
}

fn iter_items_mut<'a>(
    parent: &'a mut Value,
    field: &str,
) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    parent
        .get_mut(field)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
}

/// Replaces each scalar in `value` with a distinct text that is valid base64.
fn redact_scalars(value: Option<&mut Value>, redacted_count: &mut usize) {
    match value {
        None | Some(Value::Null) => {}
        Some(Value::Object(map)) => map
            .values_mut()
            .for_each(|child| redact_scalars(Some(child), redacted_count)),
        Some(Value::Array(items)) => items
            .iter_mut()
            .for_each(|child| redact_scalars(Some(child), redacted_count)),
        Some(scalar) => {
            *redacted_count += 1;
            *scalar = format!("REDACTED{:04}", *redacted_count % 10_000).into();
        }
    }
}

fn redact_overriders(overriders: &mut Value, redacted_count: &mut usize) {
    for patch in iter_items_mut(overriders, "plaintext")
        .filter(|patch| can_write_secret_data(&patch["path"]))
    {
        redact_scalars(patch.get_mut("value"), redacted_count);
    }
    for patch in iter_items_mut(overriders, "fieldOverrider")
        .filter(|patch| can_write_secret_data(&patch["fieldPath"]))
    {
        for format in ["json", "yaml"] {
            for operation in iter_items_mut(patch, format) {
                redact_scalars(operation.get_mut("value"), redacted_count);
            }
        }
    }
    for path in ["/merge/data", "/merge/stringData"] {
        redact_scalars(overriders.pointer_mut(path), redacted_count);
    }
}

/// Returns `policy` without status, annotations and values for Secrets, and the number of those values.
pub(super) fn to_editable_policy(policy: &Value) -> (Value, usize) {
    let mut spec = policy["spec"].clone();
    let selectors = as_items(&policy["spec"]["resourceSelectors"]);
    let can_select_secret = selectors.is_empty()
        || selectors.iter().any(|selector| {
            matches_pattern(selector["kind"].as_str().unwrap_or("*"), api::SECRET.kind)
        });
    let mut redacted_count = 0;
    if can_select_secret {
        for overriders in
            iter_items_mut(&mut spec, "overrideRules").filter_map(|rule| rule.get_mut("overriders"))
        {
            redact_overriders(overriders, &mut redacted_count);
        }
        if let Some(overriders) = spec.get_mut("overriders") {
            redact_overriders(overriders, &mut redacted_count);
        }
    }
    let mut metadata = policy["metadata"].as_object().cloned().unwrap_or_default();
    metadata.retain(|field, _| matches!(field.as_str(), "name" | "namespace" | "labels"));
    (
        json!({"apiVersion": policy.api_version(), "kind": policy.kind(), "metadata": metadata, "spec": spec}),
        redacted_count,
    )
}

/// Renders the diff and the lint findings for the policy in the parameter `yaml`.
pub(super) async fn preview_policy(
    reader: &PageReader,
    resource: KnownResource,
    key: &ObjectKey,
) -> anyhow::Result<String> {
    let documents = parse_manifests("policy.yaml", reader.get_param("yaml").unwrap_or_default())?;
    ensure!(
        matches!(&documents[..], [document] if document.object.to_key() == *key),
        "the editor must contain only {key}; `pennant diff -f` previews other objects"
    );
    let (edited, locations) = SourceLocations::split_documents(documents);
    let mut stored = reader
        .require_object(resource, key.namespace(), key.name())
        .await?
        .parse_object();
    stored["spec"] = to_editable_policy(&stored).0["spec"].take();
    let mut changed = stored.clone();
    if edited[0]["spec"] != stored["spec"] {
        // A Lazy policy orders changes by these fields.
        changed["metadata"]["generation"] = stored.generation().saturating_add(1).into();
        changed["metadata"]["resourceVersion"] = (u64::MAX - 1).to_string().into();
        changed["spec"] = edited[0]["spec"].clone();
    }

    let cache = PlanInputCache {
        reader,
        is_included: &|_| true,
    };
    let scope = match key.namespace() {
        "" => NamespaceScope::All,
        namespace => NamespaceScope::from_namespaces([namespace]),
    };
    let mut hub = cache
        .create_hub_reader()
        .await?
        .with_renderer()
        .read_base_objects(scope)
        .await?;
    let changes = [changed];
    read_affected_templates(&mut hub, &changes, std::iter::empty()).await?;
    let options = DiffOptions {
        cluster_filter: None,
        secret_visibility: SecretVisibility::Masked,
        input_mode: InputMode::Live,
        locations: &locations,
        renderer: Some(render_application),
    };
    hub.objects.insert(key.clone(), stored);
    let (before, after) = hub.into_diff_inputs(changes.into());
    let (diff, plan_set) = compute_diff(before, after, Timestamp::now(), options);
    let findings = collect_findings(&plan_set, &locations, InputMode::Live, Some(key));
    rayon::spawn(move || drop(plan_set));
    let diff = build_diff_view(&diff, MAX_CHANGE_COUNT);
    render_template("preview.html", &json!({"diff": diff, "findings": findings}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_policy(selectors: Value) -> Value {
        let overriders = json!({
            "plaintext": [
                {"path": "/data/password", "operator": "add", "value": "hunter2"},
                {"path": "/stringData", "operator": "add", "value": {"a": "hunter2"}},
                {"path": "/metadata/labels/tier", "operator": "add", "value": "gold"},
            ],
            "fieldOverrider": [{"fieldPath": "/data/config", "yaml": [{"subPath": "/a", "value": "hunter2"}]}],
            "merge": {"stringData": {"b": "hunter2"}},
        });
        json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": "OverridePolicy",
            "metadata": {"name": "a", "annotations": {api::labels::LAST_APPLIED: "hunter2"}},
            "spec": {"resourceSelectors": selectors, "overriders": overriders, "overrideRules": [{"overriders": overriders}]},
        })
    }

    #[test]
    fn editable_policy_has_no_value_for_a_secret() {
        for selectors in [
            json!([{"kind": "Secret"}]),
            json!([{"kind": "Service"}, {"kind": "*"}]),
            Value::Null,
        ] {
            let (policy, redacted_count) = to_editable_policy(&build_policy(selectors));
            let text = policy.to_string();
            assert!(!text.contains("hunter2") && text.contains("gold"), "{text}");
            assert_eq!(redacted_count, 8);
        }
    }

    #[test]
    fn editable_policy_keeps_values_for_other_kinds() {
        let policy = build_policy(json!([{"kind": "ConfigMap"}]));
        assert_eq!(to_editable_policy(&policy).0["spec"], policy["spec"]);
    }
}
