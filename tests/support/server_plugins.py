"""What a deployment might configure its server with."""

from jupyter_server.auth import Authorizer


class NoGpuAccess(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return (action, resource) != ("read", "gpumagic")
