# One cluster behind front ends on several nodes. Start Ray with start-node, and then run this on each of those nodes:
#     SHOAL_API_KEY=... SHOAL_ADMIN_KEY=... shoal serve MODEL --config deploy/replicated.yaml
# The first command starts the workers, and the others join it. The workers run until `shoal stop shoal`.
name: shoal
ray_address: auto
api_server_count: 2 # on each node
host: 0.0.0.0
