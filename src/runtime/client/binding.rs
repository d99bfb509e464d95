//! Looks up the binding of a template by name.

use serde_json::Value;

use super::{Client, Error, build_object_path};
use crate::api::binding::{self, ResourceBinding};
use crate::api::object::ObjectKey;

impl Client {
    /// Reads the binding of `template`. It needs no permission to list bindings.
    pub async fn get_binding(
        &self,
        template: &ObjectKey,
    ) -> Result<Option<ResourceBinding>, Error> {
        let resource = binding::get_binding_resource(template.namespace());
        let read_object = |key: ObjectKey| {
            self.get_object(build_object_path(resource, key.namespace(), key.name()))
        };
        Self::find_binding(template, read_object).await
    }

    /// Finds the binding of `template` among the objects that `read_object` returns for its
    /// possible keys. An undecodable one is an error, since it may be that binding.
    pub(crate) async fn find_binding<F: Future<Output = Result<Option<Value>, Error>>>(
        template: &ObjectKey,
        read_object: impl Fn(ObjectKey) -> F,
    ) -> Result<Option<ResourceBinding>, Error> {
        let resource = binding::get_binding_resource(template.namespace());
        let mut decode_error = None;
        for name in binding::compute_binding_names(template) {
            let object = read_object(resource.build_key(template.namespace(), &name)).await?;
            match object.as_ref().map(ResourceBinding::decode_object) {
                Some(Ok(binding)) if binding.get_template_key() == *template => {
                    return Ok(Some(binding));
                }
                Some(Err(error)) => decode_error = Some(error),
                // The name is unused, or in use by another template's binding.
                _ => {}
            }
        }
        decode_error.map_or(Ok(None), |error| Err(Box::new(error).into()))
    }
}
