"""The rules for a recipe that names a remote store."""

from rlctl.config.recipe import Recipe
from rlctl.errors import BadInput
from rlctl.system.remote.variables import credential_names, pick_secrets
from rlctl.text.redaction import undeclared_secrets


def check_storage(recipe: Recipe) -> None:
    checkpoint, variables = recipe.checkpoint, recipe.env.set
    if checkpoint.mirror and checkpoint.save != "full":
        cause = f'with checkpoint.save = "{checkpoint.save}", the run could not continue from its mirror'
        raise BadInput("checkpoint.mirror", cause, 'Set checkpoint.save to "full".')
    for name in pick_secrets(credential_names(recipe.store_schemes), variables):
        cause = "this is a store's credential, and the recipe is recorded"
        raise BadInput(f"env.set.{name}", cause, "Export it in the shell instead. It is then forwarded.")
    for name in undeclared_secrets(variables) if checkpoint.mirror else ():
        cause = "this looks like a secret, and the recipe is copied to the mirror"
        raise BadInput(f"env.set.{name}", cause, "Export it in the shell, and name it in env.secrets.")
