// Objects that a kernel reaches through an array of pointers.

struct Body {
    float3 position;
    float3 velocity;
    int steps;
    Body* leader;
};

// Moves each body with its leader's velocity, or with its own if it has none. One thread a body.
__global__ void advance(Body** bodies, int count, float seconds) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    Body* body = bodies[i];
    float3 velocity = (body->leader ? body->leader : body)->velocity;
    body->position.x += velocity.x * seconds;
    body->position.y += velocity.y * seconds;
    body->position.z += velocity.z * seconds;
    ++body->steps;
}
