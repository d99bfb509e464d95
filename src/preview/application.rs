//! Plans objects together with the renders of their applications.

use std::sync::{Mutex, PoisonError};

use jiff::Timestamp;
use rayon::prelude::*;
use serde_json::Value;

use crate::api::application::{ApplicationSpec, is_application_key};
use crate::api::cluster::Cluster;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::application::{ApplicationRenderer, RenderOutput, build_render_request};
use crate::propagation::plan::{
    ApplicationCatalog, PlanContext, PlanObjects, PlanSet, plan_with_render_outputs,
};

/// Plans `inputs`, and runs the renders that the plans request, as the hub does. Without
/// a `renderer`, applications are scheduled and their clusters are suspended.
pub(crate) fn plan_with_renderer(
    inputs: PlanObjects,
    now: Timestamp,
    renderer: Option<ApplicationRenderer>,
) -> PlanSet {
    let is_application = |object: &Value| {
        object.kind().ends_with("Application") && is_application_key(&object.to_key())
    };
    let plan_unrendered = |inputs| plan_with_render_outputs(inputs, Default::default(), now);
    let Some(renderer) = renderer.filter(|_| inputs.objects.iter().any(is_application)) else {
        return plan_unrendered(inputs);
    };
    let PlanSet {
        context, templates, ..
    } = plan_unrendered(inputs.clone());
    let mut requests = Vec::new();
    for planned in &templates {
        let tasks = planned.plan.expansion.application.tasks.iter();
        requests.extend(tasks.map(|task| (&planned.template.key, &*task.request)));
    }
    let read_keys = Mutex::new(Vec::new());
    let results: Vec<_> = requests
        .par_iter()
        .map(|&(application, request)| {
            renderer(application, request, &|key| {
                let mut read_keys = read_keys.lock().unwrap_or_else(PoisonError::into_inner);
                read_keys.push((application, key.clone()));
                context.get_object(key)
            })
        })
        .collect();
    let mut catalog = ApplicationCatalog::default();
    for ((application, request), result) in requests.iter().zip(results) {
        catalog.insert_output(application, request, result);
    }
    let mut plan_set = plan_with_render_outputs(inputs, catalog, now);
    // A reader of a live hub then requests the remaining chunks of a bundle.
    for (application, key) in read_keys
        .into_inner()
        .unwrap_or_else(PoisonError::into_inner)
    {
        let templates = &mut plan_set.templates;
        if let Ok(index) =
            templates.binary_search_by(|planned| planned.template.key.cmp(application))
        {
            templates[index].plan.expansion.input_keys.insert(key);
        }
    }
    plan_set
}

/// The output for `cluster` of `application`, to which its own overrides are applied. `None` if the
/// render fails, or if the object is of another kind.
pub(super) fn find_render_output(
    context: &PlanContext,
    application: &Value,
    cluster: &Cluster,
    renderer: ApplicationRenderer,
) -> Option<RenderOutput> {
    let key = Some(application.to_key()).filter(is_application_key)?;
    let spec = ApplicationSpec::from_object(application).ok()?;
    let mut get_object = |key: &ObjectKey| context.get_object(key);
    let request = build_render_request(application, &spec, cluster, &mut get_object).ok()?;
    renderer(&key, &request, &get_object).ok()
}
