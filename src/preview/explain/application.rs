//! Explains the values that an application takes from `valuesFrom`.

use serde_json::Value;

use super::history::RenderTrace;
use crate::api::SECRET;
use crate::api::application::{ApplicationSpec, get_reference_namespace, is_application_key};
use crate::api::cluster::Cluster;
use crate::api::object::ObjectExt;
use crate::application::values::{merge_values, read_values_layers};
use crate::preview::SecretVisibility;
use crate::propagation::plan::PlanContext;

/// Appends a stage for each entry of `valuesFrom`, in descending precedence. Each sets the values
/// that are still unset. Does nothing unless `trace` is that of an application.
pub(super) fn trace_values_sources(
    context: &PlanContext,
    trace: &mut RenderTrace,
    cluster: &Cluster,
    secret_visibility: SecretVisibility,
) {
    let key = trace.get_final_object().to_key();
    let spec =
        is_application_key(&key).then(|| ApplicationSpec::from_object(trace.get_final_object()));
    let Some(Ok(spec)) = spec else { return };
    let namespace = get_reference_namespace(&key);
    let layers = read_values_layers(&spec, namespace, cluster, &mut |key| {
        context.get_object(key)
    });
    for mut layer in layers.into_iter().flatten().rev() {
        if secret_visibility == SecretVisibility::Masked && SECRET.matches_key(&layer.source_key) {
            mask_leaves(&mut layer.values);
        }
        let mut object = trace.get_final_object().clone();
        let values = &mut object["spec"]["values"];
        if values.is_object() {
            merge_values(&mut layer.values, values.take());
        }
        *values = layer.values;
        trace.push_stage(
            &format!("spec.valuesFrom[{}], {}", layer.index, layer.source_key),
            object,
        );
    }
}

fn mask_leaves(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(mask_leaves),
        _ => *value = "***".into(),
    }
}
