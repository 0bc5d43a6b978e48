// Kernels on pointer structures. tests/trees/types.py declares the same structs.

struct Node { int value; Node* next; float* samples; };
struct Point { float x, y; };
struct Path { Point origin; Point* points; int count; Point corners[2]; };
struct Span { float* data; int count; };

__constant__ Span span;
__device__ int** rows_global;

__global__ void sum_list(int* out, const Node* node) {
    for (*out = 0; node; node = node->next) *out += node->value;
}

__global__ void reverse_list(Node** head) {
    Node* done = nullptr;
    while (Node* node = *head) *head = node->next, node->next = done, done = node;
    *head = done;
}

__global__ void deep(int* out, int*** cube) { *out = cube[1][0][2]; }
__global__ void walk(float* out, const Path* path) { *out = path->origin.y + path->points[path->count - 1].x + path->corners[1].x; }
__global__ void scale_span(Span by_value, float factor) { by_value.data[by_value.count - 1] *= factor; }
__global__ void scale_global_span(float factor) { span.data[span.count - 1] *= factor; }
__global__ void first_of_global_rows(int* out) { *out = rows_global[0][0]; }
__global__ void set_pointer(void* place, const void* target) { *(const void**)place = target; }
__global__ void allocate(void** out, size_t size) { *out = malloc(size); }
