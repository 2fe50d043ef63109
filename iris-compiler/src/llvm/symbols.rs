//! LLVM's C API, defined here so that inkwell links without LLVM.
//!
//! Each function is a trampoline: one jump through its own slot, which [`super::open`] fills.

use std::ffi::c_void;
use std::sync::atomic::AtomicPtr;

/// Where each function of [`NAMES`] jumps.
pub(super) static SLOTS: [AtomicPtr<c_void>; NAMES.len()] =
    [const { AtomicPtr::new(unbound as *mut c_void) }; NAMES.len()];

extern "C" fn unbound() {
    unreachable!("LLVM was called before it was opened");
}

macro_rules! trampolines {
    ($($name:ident)*) => {
        pub(super) const NAMES: &[&str] = &[$(concat!("LLVM", stringify!($name))),*];

        // Hidden, so that another LLVM in the process, such as ROCm's, never binds to them.
        std::arch::global_asm!(
            ".set .Liris_slot, 0",
            $(concat!(
                ".globl LLVM", stringify!($name), "\n",
                ".hidden LLVM", stringify!($name), "\n",
                "LLVM", stringify!($name), ": jmp *{slots}+.Liris_slot(%rip)\n",
                ".set .Liris_slot, .Liris_slot+8",
            ),)*
            slots = sym SLOTS,
            options(att_syntax),
        );
    };
}

// If the linker reports an undefined `LLVMSomething`, add `Something`.
trampolines! {
    ABIAlignmentOfType ABISizeOfType AddAnalysisPasses AddAttributeAtIndex AddCallSiteAttribute AddCase
    AddClause AddDestination AddFunction AddGlobal AddGlobalInAddressSpace AddIncoming AddModuleFlag
    AddNamedMetadataOperand AlignOf AppendBasicBlockInContext AppendExistingBasicBlock ArrayType
    BFloatTypeInContext BasicBlockAsValue BlockAddress BuildAShr BuildAdd BuildAddrSpaceCast BuildAggregateRet
    BuildAlloca BuildAnd BuildArrayAlloca BuildArrayMalloc BuildAtomicCmpXchg BuildAtomicCmpXchgSyncScope
    BuildAtomicRMW BuildAtomicRMWSyncScope BuildBinOp BuildBitCast BuildBr BuildCall2
    BuildCallWithOperandBundles BuildCast BuildCondBr BuildExactSDiv BuildExtractElement BuildExtractValue
    BuildFAdd BuildFCmp BuildFDiv BuildFMul BuildFNeg BuildFPCast BuildFPExt BuildFPToSI BuildFPToUI
    BuildFPTrunc BuildFRem BuildFSub BuildFence BuildFenceSyncScope BuildFree BuildFreeze BuildGEP2
    BuildGEPWithNoWrapFlags BuildGlobalString BuildGlobalStringPtr BuildICmp BuildInBoundsGEP2 BuildIndirectBr
    BuildInsertElement BuildInsertValue BuildIntCast BuildIntCast2 BuildIntToPtr BuildInvoke2 BuildIsNotNull
    BuildIsNull BuildLShr BuildLandingPad BuildLoad2 BuildMalloc BuildMemCpy BuildMemMove BuildMemSet BuildMul
    BuildNSWAdd BuildNSWMul BuildNSWNeg BuildNSWSub BuildNUWAdd BuildNUWMul BuildNUWNeg BuildNUWSub BuildNeg
    BuildNot BuildOr BuildPhi BuildPointerCast BuildPtrDiff2 BuildPtrToInt BuildResume BuildRet BuildRetVoid
    BuildSDiv BuildSExt BuildSExtOrBitCast BuildSIToFP BuildSRem BuildSelect BuildShl BuildShuffleVector
    BuildStore BuildStructGEP2 BuildSub BuildSwitch BuildTrunc BuildTruncOrBitCast BuildUDiv BuildUIToFP
    BuildURem BuildUnreachable BuildVAArg BuildXor BuildZExt BuildZExtOrBitCast ByteOrder
    CallFrameAlignmentOfType CanValueUseFastMathFlags ClearInsertionPosition CloneModule ConstAdd
    ConstAddrSpaceCast ConstAllOnes ConstArray ConstArray2 ConstBitCast ConstExtractElement ConstGEP2
    ConstInBoundsGEP2 ConstInsertElement ConstInt ConstIntGetSExtValue ConstIntGetZExtValue
    ConstIntOfArbitraryPrecision ConstIntOfStringAndSize ConstIntToPtr ConstNSWAdd ConstNSWNeg ConstNSWSub
    ConstNUWAdd ConstNUWNeg ConstNUWSub ConstNamedStruct ConstNeg ConstNot ConstNull ConstPointerCast
    ConstPointerNull ConstPtrToInt ConstReal ConstRealGetDouble ConstRealOfStringAndSize ConstShuffleVector
    ConstStringInContext ConstStringInContext2 ConstStructInContext ConstSub ConstTrunc ConstTruncOrBitCast
    ConstVector ConstXor ConsumeError ContextCreate ContextDispose ContextGetDiagnosticHandler
    ContextSetDiagnosticHandler ContextSetDiscardValueNames CopyStringRepOfTargetData CountBasicBlocks
    CountIncoming CountParamTypes CountParams CountStructElementTypes CreateBuilderInContext CreateDIBuilder
    CreateDIBuilderDisallowUnresolved CreateEnumAttribute CreateFunctionPassManagerForModule
    CreateMemoryBufferWithContentsOfFile CreateMemoryBufferWithMemoryRange
    CreateMemoryBufferWithMemoryRangeCopy CreateMemoryBufferWithSTDIN CreateMessage CreateOperandBundle
    CreatePassBuilderOptions CreatePassManager CreateStringAttribute CreateTargetData CreateTargetDataLayout
    CreateTargetMachine CreateTargetMachineOptions CreateTargetMachineWithOptions CreateTypeAttribute
    DIBuilderCreateArrayType DIBuilderCreateAutoVariable DIBuilderCreateBasicType DIBuilderCreateCompileUnit
    DIBuilderCreateConstantValueExpression DIBuilderCreateDebugLocation DIBuilderCreateEnumerationType
    DIBuilderCreateEnumerator DIBuilderCreateExpression DIBuilderCreateFile DIBuilderCreateFunction
    DIBuilderCreateGlobalVariableExpression DIBuilderCreateLexicalBlock DIBuilderCreateLexicalBlockFile DIBuilderCreateMemberType
    DIBuilderCreateNameSpace DIBuilderCreateParameterVariable DIBuilderCreatePointerType
    DIBuilderCreateReferenceType DIBuilderCreateStructType DIBuilderCreateSubroutineType
    DIBuilderCreateTypedef DIBuilderCreateUnionType DIBuilderFinalize DIBuilderGetOrCreateSubrange
    DIBuilderInsertDbgValueRecordBefore DIBuilderInsertDeclareRecordAtEnd DIBuilderInsertDeclareRecordBefore
    DILocationGetColumn DILocationGetLine DILocationGetScope DITypeGetAlignInBits DITypeGetOffsetInBits
    DITypeGetSizeInBits DebugMetadataVersion DeleteBasicBlock DeleteFunction DeleteGlobal DisposeBuilder
    DisposeDIBuilder DisposeErrorMessage DisposeExecutionEngine DisposeMemoryBuffer DisposeMessage
    DisposeModule DisposeOperandBundle DisposePassBuilderOptions DisposePassManager DisposeTargetData
    DisposeTargetMachine DisposeTargetMachineOptions DoubleTypeInContext DumpModule DumpValue ElementAtOffset
    EnablePrettyStackTrace FP128TypeInContext FinalizeFunctionPassManager FloatTypeInContext FunctionType
    GetAlignment GetAllocatedType GetArrayLength GetAsString GetAtomicRMWBinOp GetAttributeCountAtIndex
    GetAttributesAtIndex GetBasicBlockName GetBasicBlockParent GetBasicBlockTerminator GetBasicBlocks
    GetBufferSize GetBufferStart GetCallSiteAttributeCount GetCallSiteAttributes GetCallSiteEnumAttribute
    GetCallSiteStringAttribute GetCalledFunctionType GetCalledValue GetComdat GetComdatSelectionKind
    GetConstOpcode GetCurrentDebugLocation2 GetDLLStorageClass GetDataLayoutStr GetDefaultTargetTriple
    GetDiagInfoDescription GetDiagInfoSeverity GetElementAsConstant GetElementType GetEnumAttributeAtIndex
    GetEnumAttributeKind GetEnumAttributeKindForName GetEnumAttributeValue GetErrorMessage GetErrorTypeId
    GetExact GetFCmpPredicate GetFastMathFlags GetFirstBasicBlock GetFirstFunction GetFirstGlobal
    GetFirstInstruction GetFirstParam GetFirstTarget GetFirstUse GetFunctionCallConv GetGC
    GetGEPSourceElementType GetHostCPUFeatures GetHostCPUName GetICmpPredicate GetICmpSameSign
    GetIncomingBlock GetIncomingValue GetIndices GetInitializer GetInlineAsm GetInsertBlock
    GetInstructionCallConv GetInstructionOpcode GetInstructionParent GetIntTypeWidth GetIntrinsicDeclaration
    GetIntrinsicID GetIsDisjoint GetLastBasicBlock GetLastEnumAttributeKind GetLastFunction GetLastGlobal
    GetLastInstruction GetLastParam GetLinkage GetMDKindIDInContext GetMDNodeNumOperands GetMDNodeOperands
    GetMDString GetMetadata GetModuleContext GetModuleDebugMetadataVersion GetModuleFlag GetModuleIdentifier
    GetNNeg GetNSW GetNUW GetNamedFunction GetNamedGlobal GetNamedMetadataNumOperands GetNamedMetadataOperands
    GetNextBasicBlock GetNextFunction GetNextGlobal GetNextInstruction GetNextParam GetNextTarget GetNextUse
    GetNumArgOperands GetNumIndices GetNumOperandBundleArgs GetNumOperandBundles GetNumOperands GetOperand
    GetOperandBundleArgAtIndex GetOperandBundleAtIndex GetOperandBundleTag GetOperandUse GetOrInsertComdat
    GetOrdering GetParam GetParamTypes GetParams GetPersonalityFn GetPointerAddressSpace GetPoison
    GetPreviousBasicBlock GetPreviousFunction GetPreviousGlobal GetPreviousInstruction GetReturnType
    GetSection GetSourceFileName GetStringAttributeAtIndex GetStringAttributeKind GetStringAttributeValue
    GetStructElementTypes GetStructName GetSubprogram GetSyncScopeID GetTailCallKind GetTarget
    GetTargetDescription GetTargetFromName GetTargetFromTriple GetTargetMachineCPU
    GetTargetMachineFeatureString GetTargetMachineTarget GetTargetMachineTriple GetTargetName
    GetThreadLocalMode GetTypeAttributeValue GetTypeByName2 GetTypeContext GetTypeKind GetUndef
    GetUnnamedAddress GetUsedValue GetUser GetValueKind GetValueName2 GetVectorSize GetVersion GetVisibility
    GetVolatile GlobalGetValueType GlobalSetMetadata HalfTypeInContext HasMetadata HasPersonalityFn
    InitializeAMDGPUAsmParser InitializeAMDGPUAsmPrinter InitializeAMDGPUTarget InitializeAMDGPUTargetInfo
    InitializeAMDGPUTargetMC InitializeNVPTXAsmPrinter InitializeNVPTXTarget InitializeNVPTXTargetInfo
    InitializeNVPTXTargetMC InitializeX86AsmParser InitializeX86AsmPrinter InitializeX86Disassembler
    InitializeX86Target InitializeX86TargetInfo InitializeX86TargetMC InsertBasicBlockInContext
    InsertIntoBuilder InsertIntoBuilderWithName InstallFatalErrorHandler InstructionClone
    InstructionEraseFromParent InstructionGetDebugLoc InstructionRemoveFromParent InstructionSetDebugLoc
    Int128TypeInContext Int16TypeInContext Int1TypeInContext Int32TypeInContext Int64TypeInContext
    Int8TypeInContext IntPtrTypeForASInContext IntPtrTypeInContext IntTypeInContext IntrinsicGetType
    IntrinsicIsOverloaded IsABasicBlock IsACallInst IsAConstantArray IsAConstantDataArray IsAConstantDataVector
    IsAConstantInt IsAConstantVector IsAFunction IsAInstruction IsALoadInst IsAMDNode IsAMDString IsATerminatorInst
    IsConditional IsConstant IsConstantString IsDeclaration IsEnumAttribute IsExternallyInitialized
    IsFunctionVarArg IsGlobalConstant IsInBounds IsMultithreaded IsNull IsOpaqueStruct IsPackedStruct IsPoison
    IsStringAttribute IsTailCall IsThreadLocal IsTypeAttribute IsUndef LoadLibraryPermanently
    LookupIntrinsicID MDNodeInContext2 MDStringInContext2 MetadataAsValue MetadataReplaceAllUsesWith
    MetadataTypeInContext ModuleCreateWithNameInContext MoveBasicBlockAfter MoveBasicBlockBefore
    NormalizeTargetTriple OffsetOfElement PPCFP128TypeInContext ParseCommandLineOptions ParseIRInContext
    ParseIRInContext2 PassBuilderOptionsSetCallGraphProfile PassBuilderOptionsSetDebugLogging
    PassBuilderOptionsSetForgetAllSCEVInLoopUnroll PassBuilderOptionsSetLicmMssaNoAccForPromotionCap
    PassBuilderOptionsSetLicmMssaOptCap PassBuilderOptionsSetLoopInterleaving
    PassBuilderOptionsSetLoopUnrolling PassBuilderOptionsSetLoopVectorization
    PassBuilderOptionsSetMergeFunctions PassBuilderOptionsSetSLPVectorization PassBuilderOptionsSetVerifyEach
    PointerSize PointerSizeForAS PointerType PointerTypeInContext PointerTypeIsOpaque PositionBuilder
    PositionBuilderAtEnd PositionBuilderBefore PreferredAlignmentOfGlobal PreferredAlignmentOfType
    PrintModuleToFile PrintModuleToString PrintTypeToString PrintValueToString RemoveBasicBlockFromParent
    RemoveCallSiteEnumAttribute RemoveCallSiteStringAttribute RemoveEnumAttributeAtIndex RemoveModule
    RemoveStringAttributeAtIndex ReplaceAllUsesWith ResetFatalErrorHandler RunFunctionPassManager
    RunPassManager RunPasses RunPassesOnFunction ScalableVectorType SearchForAddressOfSymbol SetAlignment
    SetAtomicSyncScopeID SetCleanup SetCmpXchgFailureOrdering SetCmpXchgSuccessOrdering SetComdat
    SetComdatSelectionKind SetCurrentDebugLocation2 SetDLLStorageClass SetDataLayout SetExact
    SetExternallyInitialized SetFastMathFlags SetFunctionCallConv SetGC SetGlobalConstant SetICmpSameSign
    SetInitializer SetInstrParamAlignment SetInstructionCallConv SetIsDisjoint SetIsInBounds SetLinkage
    SetMetadata SetModuleIdentifier SetModuleInlineAsm2 SetNNeg SetNSW SetNUW SetOperand SetOrdering
    SetParamAlignment SetPersonalityFn SetSection SetSourceFileName SetSubprogram SetTailCall SetTailCallKind
    SetTarget SetTargetMachineAsmVerbosity SetThreadLocal SetThreadLocalMode SetUnnamedAddress SetValueName2
    SetVisibility SetVolatile SetWeak Shutdown SizeOf SizeOfTypeInBits StoreSizeOfType StripModuleDebugInfo
    StructCreateNamed StructGetTypeAtIndex StructSetBody StructTypeInContext TargetHasAsmBackend TargetHasJIT
    TargetHasTargetMachine TargetMachineEmitToFile TargetMachineEmitToMemoryBuffer TargetMachineOptionsSetABI
    TargetMachineOptionsSetCPU TargetMachineOptionsSetCodeGenOptLevel TargetMachineOptionsSetCodeModel
    TargetMachineOptionsSetFeatures TargetMachineOptionsSetRelocMode TemporaryMDNode TypeIsSized TypeOf
    ValueAsBasicBlock ValueAsMetadata ValueIsBasicBlock VectorType VerifyFunction VerifyModule ViewFunctionCFG
    ViewFunctionCFGOnly VoidTypeInContext X86FP80TypeInContext
}
