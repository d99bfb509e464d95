//! Relates the bindings that a live read has listed to their templates.

use std::collections::HashSet;

use super::{HubReader, ListKey};
use crate::api::binding::{compute_binding_names, get_binding_resource, is_binding_key};
use crate::api::object::{ObjectExt, ObjectKey};

/// Builds the keys that the binding of `template` can have.
pub(super) fn build_binding_keys(template: &ObjectKey) -> [ObjectKey; 2] {
    let resource = get_binding_resource(template.namespace());
    compute_binding_names(template).map(|name| resource.build_key(template.namespace(), &name))
}

impl HubReader<'_> {
    /// The key of each binding, valid or not, that of its template, and the list that has the template.
    pub(super) fn iter_bound_templates(
        &self,
    ) -> impl Iterator<Item = (&ObjectKey, ObjectKey, ListKey)> {
        let decoded = self.bindings.iter().map(|(key, binding)| {
            let resource = &binding.spec.resource.object;
            (
                key,
                &*resource.api_version,
                &*resource.kind,
                &*resource.name,
            )
        });
        let undecoded = (self.objects.iter())
            .filter(|(key, _)| is_binding_key(key))
            .map(|(key, binding)| {
                let resource = &binding["spec"]["resource"];
                let name = resource["name"].as_str().unwrap_or_default();
                (key, resource.api_version(), resource.kind(), name)
            });
        decoded
            .chain(undecoded)
            .map(|(key, api_version, kind, name)| {
                let namespace = key.namespace();
                let template = ObjectKey::new(api_version, kind, namespace, name);
                let list_key = (api_version.into(), kind.into(), namespace.into());
                (key, template, list_key)
            })
    }

    /// Returns the bindings whose template was not requested, which would be planned as deleted.
    pub(super) fn collect_unrelated_bindings(&self) -> HashSet<ObjectKey> {
        let Some(filter) = &self.template_filter else {
            return HashSet::new();
        };
        // The name also identifies a binding whose `spec.resource` cannot be decoded.
        let related_keys: HashSet<ObjectKey> = filter
            .iter_all_keys()
            .flat_map(build_binding_keys)
            .collect();
        let is_unrelated = |(key, template, list_key): &(&ObjectKey, ObjectKey, ListKey)| {
            !(related_keys.contains(key)
                || filter.contains_key(template)
                || self.objects.contains_key(template)
                || self.is_list_complete(list_key))
        };
        let unrelated = self.iter_bound_templates().filter(is_unrelated);
        unrelated.map(|(key, ..)| key.clone()).collect()
    }
}
